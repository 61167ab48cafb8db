//! `target_networks` as a pure function. Nothing here connects.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use forebay_core::catalog::{Catalog, Change, Keys, Records};
use forebay_core::networks::TargetNetworks;
use forebay_core::settings::{EngineSettings, key, keys};
use forebay_core::time::Timestamp;

use super::*;

#[track_caller]
fn judges(entries: &[&str], allowed: &str, refused: &str) {
    let networks = TargetNetworks::new(entries).unwrap();
    for (addresses, verdict) in [(allowed, true), (refused, false)] {
        for address in addresses.split_whitespace() {
            assert_eq!(networks.allows(address.parse().unwrap()), verdict, "{address} under {entries:?}");
        }
    }
}

#[test]
fn public_leaves_out_every_special_range_to_its_edges() {
    judges(
        &["public"],
        "1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 126.255.255.255 128.0.0.0 169.253.255.255 \
         172.15.255.255 172.32.0.0 192.167.255.255 192.169.0.0 198.17.255.255 198.20.0.0 223.255.255.255 2600::1",
        "0.0.0.0 0.255.255.255 10.0.0.0 10.255.255.255 100.64.0.0 100.127.255.255 127.0.0.1 127.255.255.255 \
         169.254.0.0 169.254.255.255 172.16.0.0 172.31.255.255 192.0.0.255 192.0.2.1 192.88.99.1 192.168.0.0 \
         198.18.0.0 198.19.255.255 198.51.100.1 203.0.113.1 224.0.0.1 239.255.255.255 240.0.0.1 255.255.255.255 \
         :: ::1 100::1 2001:db8::1 2001:2::1 3fff::1 4000::1 5f00::1 fc00::1 fdff::1 fe80::1 fec0::1 ff02::1",
    );
}

#[test]
fn an_ipv4_address_inside_an_ipv6_one_is_never_more_public_than_itself() {
    let (public, mut random) = (TargetNetworks::new(["public"]).unwrap(), fastrand::Rng::with_seed(1));
    let mut refused = 0;
    for _ in 0..20_000 {
        let inner = Ipv4Addr::from(random.u32(..));
        let within = |prefix: &str, shift: u32| {
            let outer = u128::from(prefix.parse::<Ipv6Addr>().unwrap()) | u128::from(u32::from(inner)) << shift;
            public.allows(IpAddr::V6(outer.into()))
        };
        let verdict = public.allows(inner.into());
        refused += u32::from(!verdict);
        // Mapped, NAT64 and ISATAP.
        for prefix in ["::ffff:0:0", "64:ff9b::", "2600::5efe:0:0", "2600::200:5efe:0:0"] {
            assert_eq!(within(prefix, 0), verdict, "{inner} in {prefix}");
        }
        // Compatible, translated, local NAT64, 6to4 and Teredo.
        for (prefix, shift) in [("::", 0), ("::ffff:0:0:0", 0), ("64:ff9b:1::", 0), ("2002::", 80), ("2001::", 64)] {
            assert!(!within(prefix, shift), "{inner} in {prefix}");
        }
    }
    assert!(refused > 1000);
}

#[test]
fn ranges_add_and_exclusions_take_away_in_every_form() {
    judges(
        &["10.1.0.0/16", "fd00::1"],
        "10.1.2.3 ::ffff:10.1.2.3 64:ff9b::10.1.2.3 fd00::1",
        "10.2.0.0 11.0.0.1 fd00::2",
    );
    judges(&["::ffff:10.1.0.0/112"], "10.1.2.3 ::ffff:10.1.2.3", "10.2.0.0");
    judges(&["::/0"], "fd00::1", "10.0.0.1 ::ffff:10.0.0.1 ::");
    judges(&["0.0.0.0/0", "!127.0.0.0/8"], "10.0.0.1", "127.0.0.1 ::ffff:127.0.0.1 0.0.0.0 ::ffff:0.0.0.0");
    judges(&["!11.0.0.0/24", " Public "], "11.0.1.0", "11.0.0.9 ::ffff:11.0.0.9 64:ff9b::11.0.0.9 2600::5efe:11.0.0.9");
    judges(&[], "", "11.0.0.1 127.0.0.1");
}

fn engine(keys: Value) -> Result<EngineSettings, String> {
    let mut engine = EngineSettings::default();
    let errors = key::apply(keys::ENGINE, &[], &table(keys), &["server"], &mut engine);
    errors.first().map_or(Ok(engine), |error| Err(error.to_string()))
}

#[test]
fn a_wrong_range_or_proxy_is_refused_by_its_key() {
    for (key, value, words) in [
        ("target_networks", json!(["10.0.0.0/33"]), "10.0.0.0/33"),
        ("target_networks", json!(["010.0.0.0/8"]), "a range such as"),
        ("target_networks", json!(["10.0.0.5/8"]), "write 10.0.0.0/8 for the range, or 10.0.0.5 alone"),
        ("target_networks", json!(["private"]), "\"public\""),
        ("target_networks", json!(["!10.0.0.0/8"]), "allows nothing"),
        ("target_networks", json!([["public"]]), "a list"),
        ("proxy", json!("socks5://me:hunter2@proxy.test"), "http://"),
        ("proxy", json!("proxy.test:3128"), "http://"),
        ("proxy", json!("http://me:hunter2@proxy.test/path"), "no path"),
        ("no_proxy", json!(["shop.test:8080"]), "without a scheme or a port"),
        ("no_proxy", json!(["a*.test"]), "a*.test"),
    ] {
        let refusal = engine(json!({key: value})).unwrap_err();
        assert_mentions(&refusal, &[&format!("server.{key}: "), words]);
        assert!(!refusal.contains("hunter2"), "{refusal}");
    }
    let mut config = Config::default();
    config.engine = engine(json!({"no_proxy": "*.Shop.test, [::1],10.0.0.0/8,"})).unwrap();
    assert_eq!(config.engine.no_proxy, ["shop.test", "::1", "10.0.0.0/8"]);
    assert_eq!(config.warnings()[0].to_string(), "server.no_proxy: has no effect without a proxy");
}

#[test]
fn a_literal_is_refused_when_it_is_set_however_it_is_spelt() {
    let mut catalog = Catalog::default();
    let mut apply = |change| catalog.plan(Timestamp::MIN, change, |_| None).map(|diff| catalog.commit(&diff));
    let set = |name: &str, keys: Value| Change::SetSubscription(name.into(), Keys::Merge(on_t(keys).into()));
    apply(Change::Start(Box::default(), Records::default())).unwrap();
    apply(set("older", json!({"target": "http://127.0.0.1/"}))).unwrap();
    let mut config = Config::default();
    config.engine = engine(json!({"target_networks": "public"})).unwrap();
    config.subscriptions.insert("declared".into(), on_t(json!({"target": "http://127.0.0.1/"})));
    apply(Change::Reload(Box::new(config))).unwrap();

    let hosts = "127.0.0.1 127.1 2130706433 0x7f000001 0177.0.0.1 0x7f.1 127.0.0.1. 0 %31%32%37.0.0.1 １２７。0。0。1 \
                 shop.test@127.0.0.1 [::1] [::] [::ffff:127.0.0.1] [0:0:0:0:0:FFFF:7f00:1] [64:ff9b::7f00:1] [2002:7f00:1::]";
    for (name, host) in hosts.split(' ').map(|host| ("s", host)).chain([("older", "127.0.0.1")]) {
        let refusal = format!("{:?}", apply(set(name, json!({"target": format!("http://{host}/")}))).unwrap_err());
        assert_mentions(&refusal, &["\"target\"", "outside target_networks"]);
    }
    apply(set("s", json!({"target": "http://shop.test/"}))).unwrap();
    apply(set("older", json!({"timeout": "5s"}))).unwrap();
}
