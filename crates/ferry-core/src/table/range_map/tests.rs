//! The tree against an ordered set.

use std::collections::BTreeSet;

use super::*;

fn cell(number: usize) -> HostRange {
    HostRange::new(HostAddr(number * 16), 12)
}

/// Toggles cells in the given order, and compares with a set after each step.
fn check(order: impl Iterator<Item = usize>) {
    let (mut map, mut model) = (RangeMap::<usize>::default(), BTreeSet::new());
    // One cursor follows the changes. The other is used seldom, so its leaf is often split, joined or reused.
    let [mut near, mut stale] = [Cursor::default(); 2];
    for (step, number) in order.enumerate() {
        let cursor = if step % 97 == 0 { &mut stale } else { &mut near };
        if model.insert(number) {
            map.insert(cell(number), number, cursor);
        } else {
            model.remove(&number);
            map.remove(cell(number), cursor);
        }
        let probe = number.saturating_sub(3);
        let entry = |&number: &usize| (cell(number), number);
        assert!(map.from(cell(probe).begin + 11).take(6).eq(model.range(probe..).map(entry).take(6)));
        for mut cursor in [near, stale] {
            assert_eq!(map.first_above(cell(probe).begin, &mut cursor), model.range(probe..).map(entry).next());
        }
        assert!(map.below(cell(number).end).take(3).eq(model.range(..=number).rev().map(entry).take(3)));
    }
    assert!(map.from(HostAddr::NULL).map(|(_, number)| number).eq(model));
}

#[test]
fn rising_and_falling_orders() {
    check((0..3000).chain(0..3000).chain((0..3000).rev()).chain((0..3000).rev()).chain(0..40));
}

#[test]
fn scattered_orders() {
    let scattered = |step: usize| (0..20_011).map(move |index| index * step % 20_011);
    check(scattered(7919).chain(scattered(104_729)).chain(scattered(33).take(5000)).chain(scattered(2)));
}
