//! The search for the host's uses, on the text of loops.

use super::effect::Procedures;
use super::host_use::{Found, Search};
use super::mention::Names;
use crate::source::{Kind, Sources};

/// Searches the loop on the second line. Calls of `run` have mapped the array, and `other` has mapped only others.
fn search(file: &str, name: &str, text: &str) -> Found {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join(file).to_str().unwrap().to_owned();
    std::fs::write(&file, text).unwrap();
    let mut sources = Sources::default();
    sources.read(&file);
    let source = sources.get(&file).unwrap();
    let lines = |part: &'static str| text.lines().zip(1..).filter(move |it| it.0.contains(part)).map(|it| it.1);
    let calls = lines("run(").chain(lines("other(")).chain(lines("omp target"));
    let procedures = Procedures::new(&sources, calls.map(|line| (&*file, line)));
    let names = Names { all: vec![name.into()], is_fortran: source.is_fortran, is_container: false };
    let mut search = Search::new(&procedures, &file, names, false);
    search.own_lines = lines("run(").map(|line| (line, true)).collect();
    search.add_aliases(source.procedure_around(2).unwrap(), &|_| false);
    search.run(source.around(2).find(|it| it.kind == Kind::Loop).unwrap())
}

/// The line of each update, with the body's first as 1.
fn describe(found: &Found) -> String {
    if found.is_unplaced {
        return "unplaced".into();
    }
    let reads = found.reads.iter().map(|it| match &it.condition {
        Some(condition) => format!("{} if {condition}", it.line - 3),
        None => (it.line - 3).to_string(),
    });
    let escapes = found.escapes.iter().map(|it| format!("back after {}", it.line - 3));
    Vec::from_iter(reads.chain(escapes).chain(found.effect.writes.then(|| "writes".into()))).join(", ")
}

const C_PROCEDURES: &str = "
void show(const double *x) { printf(\"\", x[0]); }
void clear(double *x) { x[0] = 0; }
void other(double *x, double *y) {
#pragma omp target
  x[0] = 1;
  show(y);
}";

fn c(name: &str, start: &str, body: &str) -> String {
    describe(&search("a.cpp", name, &format!("void f() {{ {start}\nfor (;;) {{\nrun(a);\n{body}\n}} }}{C_PROCEDURES}")))
}

fn fortran(name: &str, start: &str, body: &str) -> String {
    describe(&search("a.f90", name, &format!("program p; {start}\ndo\ncall run(a)\n{body}\nend do\nend")))
}

#[test]
fn reads_in_c_are_found_once_and_where_an_update_fits() {
    for (body, expected) in [
        ("t = a; a = b;\nn = sizeof(a) + s.a[0] + aa[0];", ""),
        ("for (;;)\n s += a[i];\nshow(a);", "1"),
        ("if (k % 9 == 0)\n show(a);", "1 if k % 9 == 0"),
        ("if (k) {\n show(a);\n}\nshow(a);", "2, 4"),
        ("if (k) { show(a); }", "1 if k"),
        ("k++; show(a);", "unplaced"),
        ("switch (k) {\ncase 0:\n show(a);\ncase 1:\n show(a);\n}", "3, 5"),
        ("if (k) goto next;\nshow(a);\nnext:\nshow(a);", "2, 4"),
        ("#ifdef DEBUG\nshow(a);\nshow(a);\n#endif\nshow(a);", "2, 5"),
        ("if (k)\n show(a);\nelse\n run(a);", "unplaced"),
        ("while (a[0] < 1) {\n run(a);\n}", "unplaced"),
        ("run(a, 1 / a[0]);", "1"),
        ("s = run(a) + a[0];", "unplaced"),
        ("if (run(a) && a[0] > 1) {\n}", "unplaced"),
        ("if (a[0] > 1) {\n run(a);\n}", "1"),
        ("if (k) other(b, a);", "1 if k"),
        ("other(a, b);\nother(b, a);", "2"),
    ] {
        assert_eq!(c("a", "", body), expected, "{body}");
    }
}

#[test]
fn the_programs_own_updates_serve() {
    assert_eq!(c("a", "", "#ifdef GPU\n#pragma omp target update from(a[0:n])\n#endif\nshow(a);"), "");
    let exchange = "!$omp target update from(a(1:2))\ncall swap_halo(a)\n!$omp target update to(a(3:4))";
    assert_eq!(fortran("a", "", &format!("{exchange}\nprint *, a")), "4");
}

#[test]
fn writes_are_found_or_allowed_for() {
    assert_eq!(c("a", "", "if (due())\n a[0].x += 1;"), "1, writes");
    assert_eq!(c("a", "", "++a[0];"), "1, writes");
    assert_eq!(c("a", "", "if (k) continue;\n*(a + 1) = 0;"), "2, back after 2");
    assert_eq!(c("a", "", "clear(a);"), "1, writes");
    assert_eq!(c("a", "", "if (k) {\n unknown(a);\n break;\n}"), "2, back after 2");
    assert_eq!(fortran("g%u", "", "if (mod(k, 5) == 0) g%u = 0"), "1 if mod(k, 5) == 0, writes");
}

#[test]
fn an_array_is_read_by_other_names() {
    assert_eq!(c("s.u", "", "t.save(); n = s.n;\ns.save();"), "2");
    assert_eq!(c("s.u", "", "x = s(9);"), "1");
    assert_eq!(c("s.u", "const auto &t = s.u;", "x = t[9];"), "1");
    assert_eq!(c("a", "auto probe = [&] { return a[9]; };", "x = probe();"), "1");
    assert_eq!(c("a", "", "double *p = a + 1;\nx = *p;"), "2");
    assert_eq!(c("buf[0]", "", "x = buf[1][9];\nx = buf[now][9];"), "2");
    assert_eq!(c("fields::u", "", "x = fields::u[9];"), "1");
    assert_eq!(fortran("a", "associate (probe => a(1:9))", "print *, probe"), "1");
    assert_eq!(fortran("a", "use m, heat => a", "print *, heat"), "1");
    assert_eq!(fortran("g%u", "", "x = g%v(1) + size(g%u) + g%up"), "");
    for read in ["call save(g)", "call g%save", "x = g%norm()"] {
        assert_eq!(fortran("g%u", "", read), "1", "{read}");
    }
}

#[test]
fn reads_in_fortran_are_found_in_each_arm() {
    for (body, expected) in [
        ("if (k) then\nprint *, a\nelse if (j) then\nprint *, a\nend if", "2, 4"),
        ("if (k) then\nelse if (a(1) > 0) then\nend if", "1"),
        ("select case (k)\ncase (0)\nprint *, a\ncase default\nprint *, a\nend select", "3, 5"),
        ("where (b > 0)\nb = a\nend where", "1"),
        ("if (k.or.a(1) > 0) exit", "1"),
        ("t => a; a => b; b => t", ""),
        ("call run(x=a(:, 1))\ncall run(a, maxval(a))", "2"),
    ] {
        assert_eq!(fortran("a", "", body), expected, "{body}");
    }
}
