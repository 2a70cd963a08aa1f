//! Which variables of Fortran's modules a procedure can name.

use super::{Kind, Source, Statement, words};

impl Source {
    /// The statements of a module, with its procedures.
    fn module(&self, name: &str) -> impl Iterator<Item = &Statement> {
        let starts = |it: &Statement| it.kind == Kind::Plain && words(&it.text).next() == Some("module");
        let from = self.statements.iter().skip_while(move |it| !words(&it.text).eq(["module", name])).skip(1);
        from.take_while(move |it| !starts(it) && !it.text.starts_with("program") && !it.text.starts_with("end"))
    }

    /// Whether `module` is here, and may keep `name` to itself.
    pub fn hides(&self, module: &str, name: &str) -> bool {
        let said = |access| self.module(module).filter(move |it| words(&it.text).next() == Some(access));
        said("private").any(|it| it.text == "private" || it.has_word(name))
            && !said("public").any(|it| it.has_word(name))
    }

    /// Whether it is certain that `procedure` needs no other `use` for it.
    pub fn sees(&self, procedure: &Statement, module: &str, name: &str) -> bool {
        let is_renamed = |it: &Statement| it.text.split("=>").skip(1).any(|rest| words(rest).next() == Some(name));
        let names_it = |it: &Statement| words(&it.text).any(|word| word == name) && !is_renamed(it);
        let uses_all = |it: &Statement| words(&it.text).eq(["use", module]);
        self.module(module).any(|it| it.lines == procedure.lines)
            || procedure.any(&mut |it| names_it(it) || uses_all(it))
    }
}

#[test]
fn a_module_is_seen_through_use() {
    let sees = |line: &str| {
        let source = Source::parse("a.f90", &format!("program p\n{line}\nend"));
        source.sees(&source.statements[0], "m", "u")
    };
    assert!(sees("use m") && sees("use m, only: u") && sees("print *, u"));
    assert!(!sees("use m, only: v") && !sees("use m, t => u") && !sees("use other"));
    let source = Source::parse(
        "a.f90",
        "module m\nprivate\npublic v\ncontains\nsubroutine s\nend\nend module\nsubroutine t\nend",
    );
    assert!(source.hides("m", "u") && !source.hides("m", "v"));
    assert!(source.sees(source.procedure_around(5).unwrap(), "m", "u"));
    assert!(!source.sees(source.procedure_around(8).unwrap(), "m", "u"));
}
