//! Size classes: steps of 16 bytes up to 128, then four to each doubling.
//!
//! Rounding a multiple of a power of two up to its class leaves it a multiple of that power, so a slot in an
//! aligned slab is as aligned as its request was rounded.

pub const COUNT: usize = 8 + 4 * 57;

/// The class that holds `len` bytes, which must be between 1 and `isize::MAX`.
#[inline]
pub fn of(len: usize) -> usize {
    let last = len - 1;
    if last < 128 {
        return last / 16;
    }
    let power = last.ilog2() as usize;
    8 + (power - 7) * 4 + (last >> (power - 2) & 3)
}

#[inline]
pub fn size(class: usize) -> usize {
    match class.checked_sub(8) {
        None => (class + 1) * 16,
        Some(step) => (5 + step % 4) << (5 + step / 4),
    }
}

#[test]
fn a_class_is_the_smallest_that_fits() {
    for len in (1..70_000).chain([1 << 40, (1 << 40) + 1, isize::MAX as usize]) {
        let class = of(len);
        assert!(class < COUNT && size(class) >= len && (class == 0 || size(class - 1) < len), "{len}");
    }
}
