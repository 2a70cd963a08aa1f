//! Whatever a variable holds, it is either understood or named in one warning.

use std::cell::RefCell;
use std::collections::BTreeSet;

use ferry_setup::Settings;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

fn read(name: &str, value: &str) -> (Settings, Vec<String>) {
    Settings::read(|asked| (asked == name).then(|| value.into()))
}

/// All that are read. The profiler must be on for some of its own.
fn names() -> Vec<String> {
    let names = RefCell::new(BTreeSet::new());
    Settings::read(|name| {
        names.borrow_mut().insert(name.to_owned());
        (name == "FERRY_PROFILE").then(|| "on".into())
    });
    names.into_inner().into_iter().collect()
}

#[test]
fn the_manual_lists_every_variable() {
    let is_setting = |name: &&String| {
        let is_ours = ["FERRY_", "LIBOMPTARGET_", "OMP_", "KMP_"].iter().any(|prefix| name.starts_with(prefix));
        is_ours && *name != ferry_check_probe::MAILBOX_VARIABLE
    };
    let manual = include_str!("../../../docs/settings.md");
    for name in names().iter().filter(is_setting) {
        assert!(manual.contains(&format!("`{name}`")), "docs/settings.md lacks {name}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 800, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_value_is_understood_or_named_and_ignored(name: Index, value in r"([-+ ,|.]|0x|[0-9]{1,21}|[kmgt]i?b?|all|on|cpu|İ|\PC){0,4}") {
        let name = name.get(&names()).clone();
        let (settings, warnings) = read(&name, &value);
        if let [warning, more @ ..] = &warnings[..] {
            prop_assert!(more.is_empty() && warning.starts_with(&name) && !warning.contains('\n'), "{:?}", warnings);
            prop_assert_eq!(format!("{settings:?}"), format!("{:?}", read("", "").0));
        }
    }

    #[test]
    fn a_size_is_read_however_it_is_spelt(
        number in 0..1_usize << 20,
        [before, between, after] in [r"[ \t]{0,2}", " ?", r"[ \t\r\n]{0,2}"],
        unit in "(?i-u)([kmgt](i?b)?|b)?",
    ) {
        let power = "kmgt".find(|letter| unit.to_lowercase().starts_with(letter)).map_or(0, |index| index + 1);
        let (settings, warnings) = read("FERRY_POOL_LIMIT", &format!("{before}{number}{between}{unit}{after}"));
        prop_assert_eq!((settings.core.pool.idle, warnings.len()), (Some(number << (10 * power)), 0));
    }
}
