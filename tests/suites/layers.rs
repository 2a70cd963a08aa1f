//! Which crates may know of which.

use ferry_tests::{cargo, output};

/// The crates of this workspace that `package` is built from or tested with, itself included.
fn crates_under(package: &str) -> Vec<String> {
    let tree =
        output(cargo().args(["tree", "--locked", "--all-features", "--prefix=none", "--package", package])).unwrap();
    let own = tree.lines().filter(|line| line.contains(" (/"));
    let mut names = Vec::from_iter(own.filter_map(|line| Some(line.split_once(' ')?.0.to_owned())));
    names.sort();
    names.dedup();
    names
}

#[test]
fn the_core_knows_no_compiler() {
    assert_eq!(crates_under("ferry-core"), ["ferry-core", "ferry-device", "ferry-model", "ferry-sys"]);
}
