//! Finds the jumps out of a loop, which OpenMP forbids in a structured block.

use super::{Kind, Statement, arguments, bracketed, words};

impl Statement {
    /// The condition of `if (...) statement`, if it can be evaluated twice.
    pub fn pure_condition(&self) -> Option<String> {
        let text =
            self.text.strip_prefix("if").filter(|_| self.kind == Kind::Branch && self.children.len() == 1)?.trim();
        let inside = text.get(1..bracketed(text).checked_sub(1)?)?;
        let plain = inside.replace("mod(", "(").replace("==", "").replace("!=", "").replace("<=", "").replace(">=", "");
        let plain = plain.replace("/=", "");
        let calls = plain.split('(').rev().skip(1).any(|it| it.trim_end().ends_with(char::is_alphanumeric));
        let is_pure = !calls && !["++", "--", "=", "''", "\"\""].iter().any(|sign| plain.contains(sign));
        is_pure.then(|| inside.split_whitespace().collect::<Vec<_>>().join(" "))
    }

    /// For each jump, the statement before which a directive would run just when it is taken, under that one's
    /// condition if it is a branch. `None` if a jump has no such place.
    pub fn exits(&self, is_fortran: bool) -> Option<Vec<&Self>> {
        let labels = Vec::from_iter(self.all().flat_map(|it| &it.labels).map(|it| &**it));
        let mut exits = Vec::new();
        self.find_exits(is_fortran, &|label| !labels.contains(&label), &mut exits).map(|()| exits)
    }

    fn find_exits<'a>(
        &'a self,
        is_fortran: bool,
        is_outside: &dyn Fn(&str) -> bool,
        exits: &mut Vec<&'a Self>,
    ) -> Option<()> {
        let is_jump = |it: &Self| it.kind == Kind::Plain && it.jumps(is_fortran, is_outside);
        let is_guarded = matches!(&self.children[..], [only] if is_jump(only) && !only.layout.has_room_before());
        if is_jump(self) || is_guarded && self.pure_condition().is_some() {
            return self.layout.has_room_before().then(|| exits.push(self));
        }
        if self.kind == Kind::Plain && !matches!(words(&self.text).next(), Some("try" | "catch")) {
            // A lambda's `return` is its own.
            return (!is_fortran || !self.may_jump(is_outside)).then_some(());
        }
        self.children.iter().try_for_each(|child| child.find_exits(is_fortran, is_outside, exits))
    }

    fn jumps(&self, is_fortran: bool, is_outside: &dyn Fn(&str) -> bool) -> bool {
        match Vec::from_iter(words(&self.text))[..] {
            ["return" | "throw", ..] => true,
            ["goto", label] | ["go", "to", label] => is_outside(label),
            ["exit" | "cycle", name] => is_fortran && !self.text.contains('=') && is_outside(name),
            _ => false,
        }
    }

    /// Fortran's computed `go to`, and its input and output with a label for errors.
    fn may_jump(&self, is_outside: &dyn Fn(&str) -> bool) -> bool {
        let is_label = |word: &str| word.starts_with(|it: char| it.is_ascii_digit()) && is_outside(word);
        match words(&self.text).next() {
            Some("goto" | "go") => words(&self.text).any(is_label),
            first => arguments(&self.text, first.unwrap_or("")).into_iter().flatten().any(|specifier| {
                ["err=", "end=", "eor="].iter().filter_map(|it| specifier.strip_prefix(it)).any(is_label)
            }),
        }
    }
}

#[test]
fn only_a_jump_to_the_outside_is_an_exit() {
    let exits = |file: &str, text: String| {
        let source = super::Source::parse(file, &text);
        let exits = source.around(2).find(|it| it.kind == Kind::Loop).unwrap().exits(source.is_fortran);
        exits.map(|all| Vec::from_iter(all.iter().map(|it| (it.first(), it.pure_condition().is_some()))))
    };
    let c = |body| exits("a.cpp", format!("f() {{\nfor (;;) {{\n{body}\n}}\nout: ; }}"));
    assert_eq!(c("if (k) return;\nif (f()) {\ngoto out;\n}"), Some(vec![(3, true), (5, false)]));
    assert_eq!(c("goto in; in: break; auto g = [] { return 1; };"), Some(vec![]));
    assert_eq!(c("if (f()) return;"), None);
    let fortran = |body| exits("a.f90", format!("\ntime: do\n{body}\nend do time\n20 continue"));
    assert_eq!(fortran("if (k) go to 20\ncycle outer"), Some(vec![(3, true), (4, false)]));
    assert_eq!(fortran("exit\nexit time\ngoto 10\n10 continue"), Some(vec![]));
    assert_eq!(fortran("read (5, *, end=20) k"), None);
}
