//! Description files: right ones, wrong ones and mangled ones.

use std::collections::BTreeSet;
use std::process::Command;

use ferry_lower::{
    Abi, Construct, Dimension, Directive, Error, Expr, Item, Map, Motion, Order, Program, Scalar, Subscript, Type,
};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

/// Bitcode does not show its symbols, so any kernel may be in it.
const IMAGE: &[u8] = b"BC\xc0\xde";

const SAMPLES: [&str; 5] = [
    include_str!("../../../examples/lowering/heat.toml"),
    include_str!("../../../tests/programs/lowering/beside_clang.toml"),
    include_str!("../../../tests/programs/lowering/derived.toml"),
    include_str!("../../../tests/programs/lowering/host.toml"),
    include_str!("../../../tests/programs/lowering/split.toml"),
];

/// It ends inside a construct, whose directive and clauses the tests add.
const PRELUDE: &str = r#"version = 1
[structs]
pair = ["a: i32", "p: f64*", "cells: f32(:)"]
[variables]
n = "i32"
x = "f64"
p = "f64*"
c = "f64[4][6]"
f = "f64(0:9, n)"
a = "f64(:,:)"
s = "pair"
[constructs.run]
parameters = "n, x, p, c, f, a, s"
"#;

fn lower(text: impl AsRef<[u8]>, abi: Abi) -> Result<String, Error> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("d.toml");
    std::fs::write(&path, text).unwrap();
    Program::read(&path)?.image(IMAGE)?.lower(abi)
}

/// The mistake is on the last line of `text`.
#[track_caller]
fn refused(text: &str, cause: &str) {
    let error = lower(text, Abi::Current).expect_err(text);
    let line = text.lines().count();
    assert!(error.to_string().contains(&format!("d.toml:{line}:")) && error.to_string().contains(cause), "{error:#}");
    assert_eq!(error.line(), Some(line as u32));
}

fn construct(directive: &str, clauses: &str) -> String {
    let kernel = if directive.contains("data") || directive.contains("update") { "" } else { "kernel = 'k'" };
    format!("{PRELUDE}directive = '{directive}'\n{kernel}\n{clauses}")
}

#[test]
fn a_wrong_file_is_refused_with_its_line() {
    let deep = format!("version = 1\nvariables.p = 'i8{}'", "*".repeat(40));
    for (text, cause) in [
        ("[variables]", "must start with `version = 1`"),
        ("news = 1\nversion = 2", "has version 2, and this ferry reads version 1"),
        ("version = '1'", "`version` takes an integer"),
        ("version = 1", "nothing to lower"),
        ("version = 1\nimages = [", "unclosed array"),
        ("version = 1\nimage = 'k.so'", "unknown key `image`"),
        ("version = 1\nimages = ['absent.so']", "absent.so: No such file"),
        ("version = 1\nimages = ['d.toml']", "no device image"),
        ("version = 1\n[[constructs]]", "`constructs` takes a table"),
        ("version = 1\n[constructs.run]", "`run` needs a `directive`"),
        ("version = 1\nconstructs.run.directive = 'parallel'", "unknown directive `parallel`"),
        ("version = 1\nconstructs.run.directive = 'target'", "needs a `kernel`"),
        ("version = 1\nconstructs.run.directive = 'target update'", "needs at least one item"),
        ("version = 1\nconstructs.'a b' = { directive = 'target', kernel = 'k' }", "\"a b\" is no symbol"),
        ("version = 1\nconstructs.abort = { directive = 'target', kernel = 'k' }", "belongs to the runtime"),
        ("version = 1\nconstructs.run = { directive = 'target', parameters = 'n' }", "`n` has no type"),
        ("version = 1\nglobals.g = 'i32[n]'", "the global `g`: its bounds must be constant"),
        ("version = 1\nvariables.x = 'double'", "unknown type `double`"),
        ("version = 1\nvariables.x = '*f64'", "expected a type"),
        ("version = 1\nvariables.x = 'f64[-1]'", "cannot have -1 elements"),
        ("version = 1\nvariables.x = 'f64[2][]'", "only the first dimension"),
        ("version = 1\nvariables.x = 'f64(*, 2)'", "only the last dimension"),
        ("version = 1\nvariables.x = 'f64(:, 2)'", "`:` in every dimension"),
        ("version = 1\nvariables.x = 'f64(2)[3]'", "an element cannot be an array"),
        ("version = 1\nvariables.x = 'f64[1000000000][1000000000]'", "more than the address space"),
        ("version = 1\nvariables.x = 'f64[1e3]'", "`1e3` is not a decimal integer"),
        ("version = 1\nstructs.s = 'a: f32(:)'\nvariables.x = 's(3)'", "cannot hold allocatables"),
        ("version = 1\nstructs.s = ['next: s*']", "`s` refers to itself"),
        ("version = 1\nstructs.s = ['a: i8', 'a: i8']", "two members named `a`"),
        ("version = 1\nstructs.s = ['a: i8[n]']", "`a` needs constant bounds"),
        ("version = 1\nstructs.i8 = ['a: i8']", "`i8` is a type already"),
        (&deep, "nested at most 32 deep"),
    ] {
        refused(text, cause);
    }
}

#[test]
fn another_encoding_is_refused_with_its_line() {
    for (bytes, line) in [(&b"version = 1\n# caf\xe9\n"[..], 2), (b"\xff\xfev\0e\0", 1)] {
        let error = lower(bytes, Abi::Current).unwrap_err();
        assert!(error.line() == Some(line) && error.to_string().contains("not UTF-8"), "{error:#}");
    }
}

#[test]
fn a_wrong_item_is_refused_with_its_line() {
    for (map, cause) in [
        ("too: x", "unknown word `too`"),
        ("to from: x", "is `to` already"),
        ("delete: x", "not `delete`"),
        ("y", "`y` is neither a global nor one of the parameters"),
        ("to: x, from: p[0:n]", "a string has one prefix"),
        ("s->a", "make the struct itself the parameter"),
        ("x x", "expected the end after `x`, found `x`"),
        ("p[0:n", "expected `]` at the end"),
        ("x[0]", "`x` has no dimension left"),
        ("x.a", "`x` is not a struct"),
        ("s%b", "`s` has no member `b`; it has `a`, `p` and `cells`"),
        ("p[0:x]", "`x` is used in an expression, but is not an integer"),
        ("p[2:]", "the extent is unknown"),
        ("p[0:-1]", "has a length of -1"),
        ("p[0:n/0]", "division by zero"),
        ("p[0:9223372036854775807]", "does not fit in 64 bits"),
        ("p[0][0]", "an item ends after its pointer"),
        ("p(1:n)", "`p` is a C array or pointer"),
        ("f[0:n]", "`f` is a Fortran array"),
        ("a(1:n)", "`a` has rank 2"),
        ("c[2:3]", "`2:3` reaches past its dimension, which has 4 elements"),
        ("f(-1:3, 1)", "`-1:3` starts before its dimension"),
        ("c[0:2][0:3]", "may have gaps"),
        ("f(1:9, :)", "may have gaps"),
        ("a(1:n, 1:2)", "may have gaps"),
        ("p[0:n:2]", "may have gaps"),
        ("p[0:n:0]", "a step must be positive"),
        ("c[0:2][0].a", "nothing may follow the section"),
        ("x, x", "`x` is named twice"),
        ("p[0:2], p[4:2]", "a second section"),
    ] {
        refused(&construct("target", &format!("map = [\n  'to: n',\n  '{map}']")), cause);
    }
}

#[test]
fn a_wrong_clause_is_refused_with_its_line() {
    let deep = format!("if = '{}1'", "(".repeat(100_000));
    for (directive, clauses, cause) in [
        ("target", "num_team = 2", "unknown key `num_team`"),
        ("target", "num_teams = 2", "`target` takes no `num_teams`"),
        ("target", "to = 'x'", "only an update has `to`"),
        ("target", "map = 3", "`map` takes a list of strings"),
        ("target", "if = true", "`if` takes a 64-bit integer"),
        ("target", "if = 'n > 4'", "pass a condition as an integer parameter"),
        ("target", &deep, "nested at most 32 deep"),
        ("target", "device = -2", "at least -1, not -2"),
        ("target", "source = 'a.f90'", "`FILE:LINE`"),
        ("target", "fallback = 'memcpy'", "belongs to the runtime"),
        ("target", "arguments = 'n, n'", "among the arguments twice"),
        ("target", "arguments = 'y'", "`y` is not a parameter"),
        ("target", "arguments = 'n'\nfirstprivate = 'x'", "not among the kernel's arguments"),
        ("target", "map = 'x'\nfirstprivate = 'x'", "in another clause already"),
        ("target", "firstprivate = 'a'", "an allocatable cannot be firstprivate"),
        ("target", "is_device_ptr = 'c'", "takes pointers"),
        ("target teams", "num_teams = 0", "at least 1, not 0"),
        ("target teams", "num_threads = 2", "takes no `num_threads`"),
        ("target enter data", "map = 'x'", "takes the map types `to` and `alloc`, not `tofrom`"),
        ("target enter data", "map = 'to: p'\nuse_device_ptr = 'p'", "overwrites `p`"),
        ("target enter data", "wait = 'w'\nuse_device_ptr = 'p'", "cannot be combined"),
        ("target exit data", "map = 'from: x'\nwait = 'w'", "takes no `wait`"),
        ("target update", "map = 'to: x'", "`to` and `from` instead of `map`"),
        ("target update", "to = 'always: x'", "the only modifier of an update"),
    ] {
        refused(&construct(directive, clauses), cause);
    }
}

#[test]
fn other_spellings_give_the_same_module() {
    let plain = construct("target teams", "map = ['always, to: s.cells(1:n)', 'tofrom: x']\nnum_teams = 16");
    let spelled = construct(" Target  TEAMS", "map = ['TO ALWAYS : s % cells ( 1 : n )', 'x']\nnum_teams = '2*(9-1)'");
    let windows = format!("\u{feff}{}", plain.replace('\n', "\r\n"));
    for other in [spelled, windows] {
        assert_eq!(lower(other, Abi::Classic).unwrap(), lower(&plain, Abi::Classic).unwrap());
    }
}

#[test]
fn the_builder_and_a_file_give_the_same_module() -> Result<(), Error> {
    let text = r#"
        version = 1
        structs.mesh = ["n: u16", "p: f32[3]*", "cells: f64(:,:)"]
        globals.table = "i8[5]"
        variables = { mesh = "mesh", halo = "i32(-1:mesh%n, *)", d = "i64", q = "u8*" }
        [constructs.run]
        directive = "target teams parallel"
        source = "C:/a b/mesh.f90:7:3"
        parameters = "mesh, halo, d, q"
        arguments = "halo, mesh, d, q"
        map = ["always, to: mesh.p[1:mesh.n-1]", "close, present, from: mesh.cells(:, 2:)", "halo(:, d:d+1)", "table[2]"]
        firstprivate = "d"
        is_device_ptr = "q"
        kernel = "k"
        fallback = "k_host"
        if = "mesh.n"
        device = "d"
        num_teams = 4
        thread_limit = "d*2"
        num_threads = 32
        trip_count = "mesh.n/2"
    "#;
    let (n, d) = (|| Expr::member("mesh", ["n"]), || Expr::variable("d"));
    let rows = Type::pointer(Type::array(Scalar::F32, Order::RowMajor, [Dimension::extent(3)])?)?;
    let mesh =
        Type::structure([("n", Scalar::U16.into()), ("p", rows), ("cells", Type::allocatable(Scalar::F64, 2)?)])?;
    let halo = Type::array(Scalar::I32, Order::ColumnMajor, [Dimension::bounds(-1, n()), Dimension::open(1)])?;
    let cells = Item::new("mesh").member("cells").section([Subscript::all(), Subscript::onwards(2)]);
    let run = Construct::new(Directive::TargetTeamsParallel, "run")
        .source("C:/a b/mesh.f90", 7, 3)
        .parameter("mesh", mesh)
        .parameter("halo", halo)
        .parameter("d", Scalar::I64)
        .parameter("q", Type::pointer(Scalar::U8)?)
        .arguments(["halo", "mesh", "d", "q"])
        .map(Map::new(Motion::To, Item::new("mesh").member("p").section([Subscript::span(1, n() - 1)])).always())
        .map(Map::new(Motion::From, cells).close().present())
        .map(Map::new(Motion::ToFrom, Item::new("halo").section([Subscript::all(), Subscript::range(d(), d() + 1)])))
        .map(Map::new(Motion::ToFrom, Item::new("table").section([Subscript::index(2)])))
        .firstprivate("d")
        .is_device_ptr("q")
        .kernel("k")
        .fallback("k_host")
        .condition(n())
        .device(d())
        .num_teams(4)
        .thread_limit(d() * 2)
        .num_threads(32)
        .trip_count(n() / 2);
    let mut program = Program::new();
    program
        .image(IMAGE)?
        .global("table", Type::array(Scalar::I8, Order::RowMajor, [Dimension::extent(5)])?)
        .construct(run);
    for abi in [Abi::Classic, Abi::Current] {
        assert_eq!(program.lower(abi)?, lower(text, abi)?);
    }
    Ok(())
}

#[test]
fn the_manual_s_description_is_right() {
    let manual = include_str!("../../../docs/lowering.md");
    let text = manual.split_once("```toml\n").and_then(|(_, rest)| rest.split_once("```")).unwrap().0;
    let ir = lower(text.replace("images =", "# images ="), Abi::Current).unwrap();
    assert!(ir.contains("define void @axpy(ptr %n, ptr %a, ptr %x, ptr %y)"));
}

#[test]
fn a_type_that_doubles_at_each_level_meets_the_limit_on_items() {
    let structs: String = (1..30).map(|level| format!("s{level} = 'a: s{0}, b: s{0}'\n", level - 1)).collect();
    let run = "[constructs.run]\ndirective = 'target'\nkernel = 'k'\nparameters = 'x'";
    refused(
        &format!("version = 1\nvariables.x = 's29'\n[structs]\ns0 = 'a: i8(:)'\n{structs}{run}"),
        "at most 65534 items",
    );
}

/// A sample with a few of its tokens replaced, removed or added.
fn mangled() -> impl Strategy<Value = String> {
    let splinters =
        ["", "", "é", "\u{0}", "\\u0000", "\\n", "\\\"", ";", "-", "/0", "*", "%", ".", ":", ",", "(", ")", "[", "]"];
    let numbers = ["0", "1", "-1", "2147483648", "140737488355328", "9223372036854775807", "-9223372036854775807"];
    let edit = (any::<Index>(), any::<Index>(), prop::option::of(select([&splinters[..], &numbers].concat())));
    (select(&SAMPLES[..]), prop::collection::vec(edit, 1..3)).prop_map(|(sample, edits)| {
        let mut tokens: Vec<_> = sample.split_inclusive(|it: char| !it.is_alphanumeric() && it != '_').collect();
        tokens = tokens
            .iter()
            .flat_map(|token| <[_; 2]>::from(token.split_at(token.len() - 1)))
            .filter(|it| !it.is_empty())
            .collect();
        for (place, other, splinter) in edits {
            let place = place.index(tokens.len());
            tokens[place] = splinter.unwrap_or(tokens[other.index(tokens.len())]);
        }
        tokens.concat()
    })
}

/// Clauses that are well formed, so that they reach the rules behind the parser.
fn invented() -> impl Strategy<Value = String> {
    let bound = || "(|0|1|3|9|-1|n|n-1|s.a/2|9223372036854775807)";
    let subscript = format!("(:|:|n|1|{0}:{0}|{0}:{0}:(2|n))", bound());
    let (square, round) = (format!(r"\[{subscript}\]"), format!(r"\({subscript},{subscript}\)"));
    let item = format!(r"(x|s|s\.a|(p|s\.p)({square})?|c({square}){{0,2}}|[fa]({round})?|s\.cells(\({subscript}\))?)");
    let kinds = [
        ("target", "map", "from"),
        ("target enter data", "map", "always, to"),
        ("target exit data", "map", "delete"),
        ("target update", "to", "present"),
    ];
    let items = prop::collection::vec(prop::string::string_regex(&item).unwrap(), 1..4);
    (select(kinds.to_vec()), items).prop_map(|((directive, key, words), items)| {
        construct(directive, &format!("if = 'n'\n{key} = '{words}: {}'", items.join(", ")))
    })
}

/// No input may panic, each error has a line, and LLVM must accept whatever is not refused.
fn survive(strategy: impl Strategy<Value = String>, cases: usize) {
    let (mut runner, mut modules, mut errors) = (TestRunner::deterministic(), BTreeSet::new(), 0);
    for abi in [Abi::Classic, Abi::Current].into_iter().cycle().take(cases) {
        let text = strategy.new_tree(&mut runner).unwrap().current();
        match std::panic::catch_unwind(|| lower(&text, abi)).unwrap_or_else(|_| panic!("on this input:\n{text}")) {
            Ok(ir) => _ = modules.insert(ir),
            Err(error) => {
                assert!(
                    error.line().is_some_and(|line| line as usize <= text.lines().count() + 1),
                    "{error:#}\n{text}"
                );
                errors += 1;
            }
        }
    }
    assert!(modules.len() > cases / 20 && errors > cases / 20, "{} modules, {errors} errors", modules.len());
    let folder = tempfile::tempdir().unwrap();
    // Each module is a compilation of its own, in one process.
    let mut clang = Command::new("clang-22");
    clang.args(["-cc1", "-triple", "x86_64-pc-linux-gnu", "-emit-llvm-only"]);
    for (number, ir) in modules.iter().enumerate() {
        let path = folder.path().join(format!("{number}.ll"));
        std::fs::write(&path, ir).unwrap();
        clang.arg(path);
    }
    assert!(clang.status().unwrap().success());
}

#[test]
fn mangled_files_are_lowered_or_refused() {
    survive(mangled(), 600);
}

#[test]
fn invented_clauses_are_lowered_or_refused() {
    survive(invented(), 600);
}
