//! Reads the brackets that end a list item's text, such as `[3][1:n:2]`. With `-g`, that tells what clang's records omit.

#![forbid(unsafe_code)]

use ferry_model::Name;
use smallvec::SmallVec;

/// Usual ranks need no allocation.
pub type Brackets<'a> = SmallVec<[Bracket<'a>; 8]>;

/// One pair of brackets. A part that is left out is empty.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Bracket<'a> {
    Subscript(&'a str),
    Section { lower: &'a str, length: &'a str, step: &'a str },
}

impl Bracket<'_> {
    /// `None` if it is not a literal.
    pub fn step(self) -> Option<u64> {
        match self {
            Self::Section { step, .. } if !step.is_empty() => literal(step).filter(|&step| step != 0),
            _ => Some(1),
        }
    }

    /// Whether elements may be skipped.
    pub fn has_gaps(self) -> bool {
        matches!(self, Self::Section { length, .. } if self.step() != Some(1) && literal(length) != Some(1))
    }
}

/// Clang prints an integer in decimal, with the suffix of its type.
pub fn literal(text: &str) -> Option<u64> {
    text.trim_matches(['(', ')']).trim_end_matches(['U', 'L']).parse().ok()
}

/// Those of clang's `;expression;file;line;column;;`, outermost first. There are none without `-g`.
pub fn brackets(name: &Name) -> Brackets<'_> {
    let mut fields = name.bytes().split(|&byte| byte == b';').skip(1);
    let (expression, file) = (fields.next().unwrap_or_default(), fields.next().unwrap_or_default());
    parse(str::from_utf8(expression).unwrap_or_default(), !file.ends_with(b".c"))
}

/// Only C++ `has_scopes`.
fn parse(expression: &str, has_scopes: bool) -> Brackets<'_> {
    let (mut found, mut colons, mut open) = (Brackets::new(), SmallVec::<[usize; 2]>::new(), 0);
    let (bytes, mut depth, mut conditionals) = (expression.as_bytes(), 0, 0);
    for (at, &byte) in bytes.iter().enumerate() {
        match (byte, depth) {
            (b'[', 0) => (open, depth, conditionals) = (at + 1, 1, 0),
            (b']', 1) => {
                let part = |from: usize, to: usize| expression[from..to].trim();
                found.push(match std::mem::take(&mut colons)[..] {
                    [] => Bracket::Subscript(part(open, at)),
                    [one] => Bracket::Section { lower: part(open, one), length: part(one + 1, at), step: "" },
                    [one, two, ..] => {
                        Bracket::Section { lower: part(open, one), length: part(one + 1, two), step: part(two + 1, at) }
                    }
                });
                depth = 0;
            }
            (_, 0) => found.clear(),
            (b'[' | b'(', _) => depth += 1,
            (b']' | b')', 2..) => depth -= 1,
            (b'?', 1) => conditionals += 1,
            (b':', 1) if has_scopes && is_in_name(bytes, at) => {}
            (b':', 1) if conditionals > 0 => conditionals -= 1,
            (b':', 1) => colons.push(at),
            _ => {}
        }
    }
    found
}

/// Whether the colon is one of C++'s `::`. In `[::2]` and `[1::k]` two colons stand around a length that is left out.
fn is_in_name(text: &[u8], colon: usize) -> bool {
    let is_letter = |byte: &u8| byte.is_ascii_alphabetic() || *byte == b'_';
    let starts_scope = |at: usize| text[at..].starts_with(b"::") && text.get(at + 2).is_some_and(is_letter);
    let Some(first) = [colon, colon.saturating_sub(1)].into_iter().find(|&at| starts_scope(at)) else { return false };
    let word = text[..first].rsplit(|it| !it.is_ascii_alphanumeric() && *it != b'_').next().unwrap_or_default();
    !word.first().is_some_and(u8::is_ascii_digit)
}

#[test]
fn only_the_last_run_of_brackets_counts() {
    let brackets = |text| parse(text, true).to_vec();
    let section = |lower, length, step| Bracket::Section { lower, length, step };
    assert_eq!(brackets("t[1].m[i][1:n[0]:2]"), [Bracket::Subscript("i"), section("1", "n[0]", "2")]);
    assert_eq!(brackets("x[a ? 1 : 2:grid::n]"), [section("a ? 1 : 2", "grid::n", "")]);
    assert_eq!(brackets("([3][4])p[::2][1::k]"), [section("", "", "2"), section("1", "", "k")]);
    assert_eq!(
        brackets("a[::lo:::N][0:decltype(d)::n]"),
        [section("::lo", "::N", ""), section("0", "decltype(d)::n", "")]
    );
    assert_eq!(brackets("t[0:2].x"), []);
    assert_eq!((section("0", "n", "2UL").step(), section("0", "1", "k").has_gaps()), (Some(2), false));
}
