//! Finding the rules that accept an event, without trying the others.
//!
//! A rule is filed under the values of one of its conditions: the one that the fewest other rules share. If those
//! places are crowded all the same, it goes on under the values of a second condition within each, and so on. An event
//! follows the same steps with its own attributes, and tries only the rules that it meets.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;

use foldhash::quality::RandomState;

use super::{CONDITIONS_MAX, Condition, Match};
use crate::event::Event;

/// A place with this many rules takes only those that have no further condition to go by.
const CROWD: usize = 4;
/// Lists multiply from one step to the next. A rule takes at most this many places for each value that it has.
const PLACES_PER_VALUE: usize = 8;
/// In place of the length of a prefix.
const WHOLE: usize = usize::MAX;

/// A hash of the names and values that lead to it from [`ROOT`].
type Place = u64;
const ROOT: Place = 0;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Filed {
    Here,
    /// Under another of its conditions, within this place.
    Further,
}

/// Rules by their ids, which should be small: memory grows with the largest.
#[derive(Default)]
pub struct MatchIndex {
    rules: Vec<Option<Match>>,
    places: BTreeSet<(Place, Filed, u32)>,
    /// For the hash of each attribute's name, how many values have each length of prefix.
    lengths: BTreeMap<(u64, usize), u32>,
    hasher: RandomState,
}

impl MatchIndex {
    /// Replaces any rule that has this id.
    pub fn insert(&mut self, id: u32, rule: &Match) {
        self.remove(id);
        let mut unused = Vec::from_iter(rule.conditions());
        let places_max = PLACES_PER_VALUE * rule.conditions().flat_map(Condition::values).count();
        let mut places = vec![ROOT];
        while let Some((crowd, index, within)) = self.least_crowded(&places, &unused, places_max) {
            self.places.extend(places.iter().filter(|place| **place != ROOT).map(|place| (*place, Filed::Further, id)));
            unused.swap_remove(index);
            places = within;
            if crowd < CROWD {
                break;
            }
        }
        self.places.extend(places.into_iter().map(|place| (place, Filed::Here, id)));
        for length in self.lengths_in(rule) {
            *self.lengths.entry(length).or_default() += 1;
        }
        self.rules.resize(self.rules.len().max(id as usize + 1), None);
        self.rules[id as usize] = Some(rule.clone());
    }

    pub fn remove(&mut self, id: u32) {
        let Some(rule) = self.rules.get_mut(id as usize).and_then(Option::take) else { return };
        let mut places = vec![ROOT];
        while let Some(condition) = rule.conditions().find(|condition| self.is_filed_under(id, places[0], *condition)) {
            places = self.places_within(&places, condition);
            for place in &places {
                self.places.remove(&(*place, Filed::Here, id));
                self.places.remove(&(*place, Filed::Further, id));
            }
        }
        for length in self.lengths_in(&rule) {
            match self.lengths.get_mut(&length) {
                Some(count @ 2..) => *count -= 1,
                _ => _ = self.lengths.remove(&length),
            }
        }
    }

    pub fn rule(&self, id: u32) -> Option<&Match> {
        self.rules.get(id as usize)?.as_ref()
    }

    /// Appends the id of each rule that accepts the event, once.
    pub fn find(&self, event: &Event, found: &mut Vec<u32>) {
        let accepts = |id: &u32| self.rule(*id).is_some_and(|rule| rule.accepts(event));
        found.extend(self.candidates(event).into_iter().filter(accepts));
    }

    /// The rules that [`Self::find`] has to try.
    #[doc(hidden)]
    pub fn candidates(&self, event: &Event) -> Vec<u32> {
        let mut steps = Vec::new();
        for (name, value) in &event.attributes {
            let has_capitals = name.bytes().any(|byte| byte.is_ascii_uppercase());
            let name = if has_capitals { self.name(&name.to_ascii_lowercase()) } else { self.name(name) };
            for (&(_, length), _) in self.lengths.range((name, 0)..=(name, WHOLE)) {
                let text = if length == WHOLE { Some(value.as_str()) } else { value.get(..length) };
                steps.extend(text.map(|text| self.step(name, length, text)));
            }
        }
        let mut ids = Vec::new();
        self.gather(ROOT, &steps, CONDITIONS_MAX, &mut ids);
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    fn gather(&self, outer: Place, steps: &[u64], depth_left: usize, ids: &mut Vec<u32>) {
        for place in steps.iter().filter(|_| depth_left > 0).map(|step| self.place(outer, *step)) {
            for (filed, id) in self.rules_at(place) {
                if filed == Filed::Further {
                    self.gather(place, steps, depth_left - 1, ids);
                    break;
                }
                ids.push(id);
            }
        }
    }

    /// Those that are filed here come first.
    fn rules_at(&self, place: Place) -> impl Iterator<Item = (Filed, u32)> {
        let from_here = self.places.range((place, Filed::Here, 0)..);
        from_here.take_while(move |entry| entry.0 == place).map(|&(_, filed, id)| (filed, id))
    }

    /// Of the conditions that can be afforded: its most crowded place's rules, its index, and its places.
    fn least_crowded(
        &self,
        outer: &[Place],
        conditions: &[Condition<'_>],
        places_max: usize,
    ) -> Option<(usize, usize, Vec<Place>)> {
        let affordable = conditions
            .iter()
            .enumerate()
            .filter(|(_, condition)| outer.len() * condition.values().count() <= places_max);
        let choices = affordable.map(|(index, condition)| {
            let places = self.places_within(outer, *condition);
            let crowd = places.iter().map(|place| self.rules_at(*place).take(4 * CROWD).count()).max().unwrap_or(0);
            (crowd, index, places)
        });
        // Among places that all have room, fewer take less memory.
        choices.min_by_key(|(crowd, _, places)| (crowd / CROWD, places.len(), *crowd))
    }

    fn is_filed_under(&self, id: u32, outer: Place, condition: Condition<'_>) -> bool {
        let first = self.steps(condition).next().map(|step| self.place(outer, step));
        first
            .is_some_and(|place| [Filed::Here, Filed::Further].iter().any(|it| self.places.contains(&(place, *it, id))))
    }

    fn places_within(&self, outer: &[Place], condition: Condition<'_>) -> Vec<Place> {
        self.steps(condition).flat_map(|step| outer.iter().map(move |outer| self.place(*outer, step))).collect()
    }

    fn steps(&self, condition: Condition<'_>) -> impl Iterator<Item = u64> {
        let name = self.name(condition.name);
        condition.values().map(split).map(move |(length, text)| self.step(name, length, text))
    }

    fn lengths_in(&self, rule: &Match) -> Vec<(u64, usize)> {
        let values = rule.conditions().flat_map(|condition| condition.values().map(move |it| (condition.name, it)));
        values.map(|(name, value)| (self.name(name), split(value).0)).collect()
    }

    fn name(&self, name: &str) -> u64 {
        self.hasher.hash_one(name)
    }

    fn step(&self, name: u64, length: usize, text: &str) -> u64 {
        self.hasher.hash_one((name, length, text))
    }

    fn place(&self, outer: Place, step: u64) -> Place {
        self.hasher.hash_one((outer, step))
    }
}

/// How much of an attribute this value looks at, and what it wants there.
fn split(value: &str) -> (usize, &str) {
    value.strip_suffix('*').map_or((WHOLE, value), |start| (start.len(), start))
}
