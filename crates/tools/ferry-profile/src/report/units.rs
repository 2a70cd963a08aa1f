//! Numbers as people read them.

fn scaled(value: u64, step: f64, units: &[&str]) -> String {
    let (mut scaled, mut power) = (value as f64, 0);
    while scaled >= 999.5 && power + 1 < units.len() {
        (scaled, power) = (scaled / step, power + 1);
    }
    let decimals = if power == 0 { 0 } else { usize::from(scaled < 99.95) + usize::from(scaled < 9.995) };
    format!("{scaled:.decimals$} {}", units[power])
}

pub fn time(nanos: u64) -> String {
    scaled(nanos, 1000.0, &["ns", "µs", "ms", "s"])
}

pub fn size(bytes: u64) -> String {
    scaled(bytes, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB"])
}

pub fn percent(part: u64, whole: u64) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole.max(1) as f64)
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[test]
fn three_digits_are_shown() {
    assert_eq!(
        [0, 999, 1000, 99_960, 999_600, 7_200_000_000_000].map(time),
        ["0 ns", "999 ns", "1.00 µs", "100 µs", "1.00 ms", "7200 s"]
    );
    assert_eq!([8, 1000, 38 << 20].map(size), ["8 B", "0.98 KiB", "38.0 MiB"]);
}
