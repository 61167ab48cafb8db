//! One suite that every back end must pass, and each broker's own cases beside it.
//!
//! The brokers are real: run it as `scripts/with-brokers cargo test -p forebay-backend --all-features`.

mod dead_letters;
mod events;
mod history;
mod outages;
mod owners;
mod progress;
mod reader;
mod repair;
mod rig;
mod routing;
mod shelf;
mod topics;

/// Makes a test of each named case, which is given a rig from `$build`.
macro_rules! cases {
    ($subject:expr, $build:ident: $($module:ident::$case:ident),* $(,)?) => {$(
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        async fn $case() {
            crate::$module::$case(crate::rig::Rig::$build(&$subject).await).await;
        }
    )*};
}

macro_rules! every_back_end {
    ($subject:expr) => {
        cases!($subject, new:
            events::bytes_key_content_type_and_attributes_come_back_as_published,
            events::a_partition_is_read_in_the_order_of_publishing,
            events::a_key_keeps_its_order_and_its_partition,
            events::a_read_stops_at_its_count_and_at_its_bytes,
            events::the_extent_counts_unread_events_and_announces_new_ones,
            progress::earliest_gets_what_was_published_before_it_existed,
            progress::latest_skips_the_past_once_and_then_keeps_its_position,
            progress::each_subscription_gets_every_event,
            progress::a_created_subscription_misses_nothing_before_it_attaches,
            progress::open_events_come_back_after_a_dropped_feed,
            progress::shelved_events_come_back_to_a_new_back_end_with_their_tries,
            progress::finished_events_stay_finished_after_a_clean_close,
            progress::the_tally_and_the_losses_outlive_the_back_end,
            progress::a_deleted_subscription_starts_afresh,
            shelf::the_queue_is_read_by_rank_and_says_when_it_is_complete,
            shelf::a_lane_is_read_between_two_ranks,
            shelf::timers_are_read_only_once_due_and_the_oldest_by_age,
            shelf::a_rewritten_row_moves_and_a_finished_one_leaves,
            dead_letters::a_dead_letter_keeps_its_event_and_outlives_the_back_end,
            dead_letters::a_dead_letter_has_its_stored_cause_or_the_one_that_its_text_shows,
            dead_letters::dead_letters_are_paged_oldest_first,
            dead_letters::a_redrive_returns_letters_to_one_subscription_with_no_attempts,
            dead_letters::a_redriven_event_outlives_the_back_end_and_can_die_again,
            dead_letters::a_purge_counts_letters_as_discarded,
            history::find_says_where_an_event_stands,
            history::a_seek_back_replays_and_leaves_dead_letters,
            history::a_seek_ahead_counts_what_it_skips,
            history::a_seek_by_time_starts_at_the_first_event_from_then,
            history::browsing_pages_through_events_and_consumes_none,
            repair::letters_are_read_by_id_and_without_their_events,
            repair::a_replaced_letter_is_redriven_once_and_dies_under_a_later_key,
            repair::redriven_events_keep_their_order_through_a_dropped_feed,
            repair::repairs_are_stored_with_their_steps_and_go_with_their_subscription,
            repair::a_replay_adds_copies_of_finished_events_and_leaves_the_rest,
            repair::a_seek_back_keeps_earlier_retries_and_redriven_events,
            repair::browsing_can_start_at_a_time,
            topics::two_may_create_a_topic_at_once,
            topics::partitions_never_shrink,
        );
    };
}

#[allow(unused_macros, reason = "no broker's feature may be on")]
macro_rules! every_broker {
    ($subject:expr) => {
        every_back_end!($subject);
        cases!($subject, new:
            topics::a_topic_that_is_not_ours_to_create_is_missing_until_it_appears,
            owners::a_subscription_has_one_owner_until_it_lets_go,
            owners::saved_control_reaches_the_next_owner,
            owners::a_dead_owner_is_succeeded_within_twenty_seconds,
            owners::a_lapsed_lease_settles_nothing,
            owners::servers_learn_of_each_other,
            outages::an_unreachable_broker_fails_in_time_and_keeps_its_secret,
        );
        cases!($subject, alone: outages::a_restart_under_load_loses_nothing_confirmed);
    };
}

macro_rules! every_back_end_that_routes {
    ($subject:expr) => {
        cases!($subject, new:
            repair::an_event_that_was_read_just_before_a_repair_keeps_its_delay,
            routing::a_routed_read_returns_the_matches_and_counts_the_rest,
            routing::a_routed_read_and_a_slice_of_the_log_stop_at_their_bytes,
            routing::what_is_passed_over_is_stored_on_request_and_open_matches_come_back,
            routing::of_two_routed_attachments_only_one_can_commit,
            routing::many_feeds_attach_and_commit_at_once,
            routing::a_seek_skips_only_the_matches_of_a_route,
            routing::passing_over_moves_a_stored_feed_fences_it_and_lets_the_log_be_trimmed,
            routing::rejections_are_stored_only_when_asked_with_an_ack_or_for_a_cap,
        );
    };
}

mod embedded {
    every_back_end!(crate::rig::EMBEDDED);
    every_back_end_that_routes!(crate::rig::EMBEDDED);
}

#[cfg(feature = "redis")]
mod redis {
    every_broker!(crate::rig::REDIS);

    mod client;
    mod foreign;
    mod ids;
    mod key_index;
    mod lost_data;
    mod servers;
    mod trimming;
}

#[cfg(feature = "postgres")]
mod postgres;

#[cfg(feature = "rabbitmq")]
mod rabbitmq;

#[cfg(feature = "kafka")]
mod kafka;
