//! Puts a message that speaks of OpenMP's directives into OpenACC's words.

/// The first that fits counts.
const DIRECTIVES: [(&str, &str); 5] = [
    ("end target data", "end data"),
    ("target enter data", "enter data"),
    ("target exit data", "exit data"),
    ("target update", "update"),
    ("target data", "data"),
];
const SENTINELS: [&str; 2] = ["#pragma omp ", "!$omp "];

/// Each must start a word. A map type's modifiers have been taken off before.
const WORDS: [(&str, &str); 26] = [
    ("map(tofrom: ", "copy("),
    ("map(to: ", "copyin("),
    ("map(from: ", "copyout("),
    ("map(alloc: ", "create("),
    ("map(release: ", "delete("),
    ("map(delete: ", "delete("),
    ("map(", "copy("),
    ("from(present: ", "self("),
    ("to(present: ", "device("),
    ("from(", "self("),
    ("to(", "device("),
    ("`map`", "data clause"),
    ("`release`", "`delete`"),
    ("`tofrom`", "`copy`"),
    ("`to`", "`copyin`"),
    ("`from`", "`copyout`"),
    ("`alloc`", "`create`"),
    ("declare target(", "declare create("),
    ("target region", "compute region"),
    ("taskwait", "wait"),
    ("is_device_ptr", "deviceptr"),
    ("use_device_ptr", "use_device"),
    ("omp_target_alloc", "acc_malloc"),
    ("omp_target_free", "acc_free"),
    ("omp_target_associate_ptr", "acc_map_data"),
    ("omp_target_memcpy", "acc_memcpy"),
];

/// A directive with its clauses, such as `target update from(a)`, becomes one that can be pasted into the source.
pub fn reword(text: &str, is_fortran: bool) -> String {
    reword_with(text, if is_fortran { "!$acc " } else { "#pragma acc " })
}

/// As [`reword`], for a caller that writes the sentinel itself.
pub fn reword_bare(text: &str) -> String {
    reword_with(text, "")
}

fn reword_with(text: &str, sentinel: &str) -> String {
    let mut text = text.replace("ompx_hold, ", "").replace("map(always, ", "map(");
    for kind in ["alloc", "to", "from", "tofrom"] {
        text = text.replace(&format!("map(present, {kind}: "), "present(");
    }
    let (mut reworded, mut rest) = (String::new(), &*text);
    while let Some(letter) = rest.chars().next() {
        // What follows a letter, a member's separator or a bracket is the program's own name.
        let starts_word = reworded.ends_with([' ', '`', '\n']) || reworded.is_empty();
        let bare = SENTINELS.iter().find_map(|sentinel| rest.strip_prefix(sentinel)).unwrap_or(rest);
        let find = |table: &[(&str, &'static str)], text| {
            table.iter().filter(|_| starts_word).find_map(|&(old, new)| Some((new, str::strip_prefix(text, old)?)))
        };
        if let Some((new, after)) = find(&DIRECTIVES, bare) {
            let has_clauses =
                after.strip_prefix(' ').and_then(|it| it.split(' ').next()).is_some_and(|it| it.contains('('));
            reworded.extend([if has_clauses || sentinel.is_empty() { sentinel } else { "acc " }, new]);
            rest = after;
        } else if let Some((new, after)) = find(&WORDS, rest) {
            reworded.push_str(new);
            rest = after;
        } else {
            reworded.push(letter);
            rest = &rest[letter.len_utf8()..];
        }
    }
    reworded
}

/// Whether the offload constructs of a running process are all OpenACC's.
#[cfg(feature = "dwarf")]
pub fn is_model_of(process: u32) -> bool {
    use object::{Object, ObjectSymbol};
    let maps = std::fs::read_to_string(format!("/proc/{process}/maps")).unwrap_or_default();
    let code = maps.lines().filter(|line| line.contains(" r-xp ") && maps.contains("/libgomp"));
    let (mut has_openacc, mut has_openmp) = (false, false);
    for file in code.filter_map(|line| std::fs::File::open(&line[line.find('/')?..]).ok()) {
        let bytes = object::ReadCache::new(file);
        let Ok(elf) = object::read::elf::ElfFile64::<object::LittleEndian, _>::parse(&bytes) else { continue };
        for name in elf.dynamic_symbols().filter(|it| it.is_undefined()).filter_map(|it| it.name().ok()) {
            has_openacc |= name.starts_with("GOACC_");
            has_openmp |= name.starts_with("GOMP_target") || name.starts_with("__tgt_");
        }
    }
    has_openacc && !has_openmp
}

#[test]
fn directives_change_and_names_stay() {
    for (openmp, fortran, openacc) in [
        ("add `target update from(a)` first", true, "add `!$acc update self(a)` first"),
        ("`target update to(s.to(1), bitmap(2))`", false, "`#pragma acc update device(s.to(1), bitmap(2))`"),
        ("put `!$omp target data map(to: a) map(b)`", true, "put `!$acc data copyin(a) copy(b)`"),
        ("map(ompx_hold, present, alloc: é) needs `target enter data`", true, "present(é) needs `acc enter data`"),
    ] {
        assert_eq!(reword(openmp, fortran), openacc);
    }
}
