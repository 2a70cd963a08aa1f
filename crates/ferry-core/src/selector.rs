//! Picks devices by number or by trait, as `OMP_AVAILABLE_DEVICES` and `OMP_DEFAULT_DEVICE` do.
//!
//! A selector is a list. Each of its entries is a number, `*`, or an expression over `kind`, `vendor`, `arch`, `isa` and
//! `uid` with `!`, `&&`, `||` and parentheses. `[i]` or `[i:n]` after an entry keeps some of what that matches.

#![forbid(unsafe_code)]

use ferry_model::Vendor;

/// Longer texts are refused, which also bounds the parser's depth.
const MAX_LEN: usize = 2000;

pub struct Traits<'a> {
    /// `None` for a CPU device.
    pub vendor: Option<Vendor>,
    pub uid: &'a str,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Selector(Vec<Entry>);

#[derive(Debug, Clone, PartialEq, Eq)]
struct Entry {
    condition: Condition,
    skip: usize,
    take: usize,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Condition {
    Number(usize),
    Trait(String, String),
    Not(Box<Condition>),
    All(Vec<Condition>),
    Any(Vec<Condition>),
}

impl Selector {
    /// `text` is in lower case.
    pub fn parse(text: &str) -> Option<Self> {
        let mut parser = Parser(Some(text).filter(|text| text.len() <= MAX_LEN)?);
        let entries = parser.list(",", Parser::entry)?;
        parser.0.trim().is_empty().then_some(Self(entries))
    }

    /// For a GPU whose number and identifier are not known: only picking a CPU device in its place rules it out.
    pub fn may_pick(&self, vendor: Vendor) -> bool {
        let picks = |vendor, uid| !self.select(&[Traits { vendor, uid }]).is_empty();
        picks(Some(vendor), "") || !picks(None, "CPU-0")
    }

    /// The indices of the devices that it picks. An entry sees only those that no earlier one has taken.
    pub fn select(&self, devices: &[Traits<'_>]) -> Vec<usize> {
        self.0.iter().fold(Vec::new(), |taken, Entry { condition, skip, take }| {
            let matching = (0..devices.len()).filter(|it| !taken.contains(it) && condition.holds(*it, &devices[*it]));
            taken.iter().copied().chain(matching.skip(*skip).take(*take)).collect()
        })
    }
}

impl Condition {
    fn holds(&self, number: usize, device: &Traits<'_>) -> bool {
        match self {
            Self::Number(wanted) => *wanted == number,
            Self::Not(inner) => !inner.holds(number, device),
            Self::All(parts) => parts.iter().all(|part| part.holds(number, device)),
            Self::Any(parts) => parts.iter().any(|part| part.holds(number, device)),
            Self::Trait(name, value) => match (&**name, &**value) {
                ("uid", uid) => device.uid.eq_ignore_ascii_case(uid),
                ("kind", "any" | "nohost") => true,
                ("kind", "cpu") | ("arch" | "isa", "x86_64") => device.vendor.is_none(),
                ("kind", "gpu") => device.vendor.is_some(),
                ("vendor", "nvidia") | ("arch" | "isa", "nvptx" | "nvptx64") => device.vendor == Some(Vendor::Nvidia),
                ("vendor", "amd") | ("arch" | "isa", "amdgcn") => device.vendor == Some(Vendor::Amd),
                ("vendor", "intel") | ("arch" | "isa", "spirv64") => device.vendor == Some(Vendor::Intel),
                _ => false,
            },
        }
    }
}

struct Parser<'a>(&'a str);

impl<'a> Parser<'a> {
    fn eat(&mut self, token: &str) -> Option<()> {
        self.0 = self.0.trim_start().strip_prefix(token)?;
        Some(())
    }

    fn word(&mut self) -> &'a str {
        let text = self.0.trim_start();
        let word;
        (word, self.0) = text.split_at(text.find(|it: char| "()[]:,&|".contains(it)).unwrap_or(text.len()));
        word.trim_end().trim_matches('"')
    }

    fn list<T>(&mut self, separator: &str, part: fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut parts = vec![part(self)?];
        while self.eat(separator).is_some() {
            parts.push(part(self)?);
        }
        Some(parts)
    }

    fn entry(&mut self) -> Option<Entry> {
        let mut entry = Entry { condition: self.expression()?, skip: 0, take: usize::MAX };
        if self.eat("[").is_some() {
            entry.skip = self.word().parse().ok()?;
            entry.take = if self.eat(":").is_some() { self.word().parse().ok()? } else { 1 };
            self.eat("]")?;
        }
        Some(entry)
    }

    fn expression(&mut self) -> Option<Condition> {
        self.list("||", |parser| parser.list("&&", Self::operand).map(Condition::All)).map(Condition::Any)
    }

    fn operand(&mut self) -> Option<Condition> {
        if self.eat("!").is_some() {
            return Some(Condition::Not(Box::new(self.operand()?)));
        }
        if self.eat("(").is_some() {
            return self.expression().filter(|_| self.eat(")").is_some());
        }
        match self.word() {
            "*" => Some(Condition::All(Vec::new())),
            name @ ("kind" | "vendor" | "arch" | "isa" | "uid") => {
                self.eat("(")?;
                let value;
                (value, self.0) = self.0.split_once(')')?;
                Some(Condition::Trait(name.into(), value.trim().trim_matches('"').into()))
            }
            number => number.parse().ok().map(Condition::Number),
        }
    }
}

#[test]
fn numbers_traits_and_subscripts_pick_devices_in_order() {
    let devices = [("GPU-a", Some(Vendor::Nvidia)), ("GPU-b", Some(Vendor::Amd)), ("CPU-0", None), ("CPU-1", None)]
        .map(|(uid, vendor)| Traits { vendor, uid });
    let picked = |text| Selector::parse(text).map(|selector| selector.select(&devices));
    assert_eq!(picked("2, 0,9").unwrap(), [2, 0]);
    assert_eq!(picked("kind(cpu),*").unwrap(), [2, 3, 0, 1]);
    assert_eq!(picked("!(kind(gpu) && vendor(nvidia)) || uid(\"gpu-b\")").unwrap(), [1, 2, 3]);
    assert_eq!(picked("vendor(intel), arch(amdgcn), vendor(nvidia)").unwrap(), [1, 0]);
    assert_eq!(picked("kind(gpu)[1], *[1:2]").unwrap(), [1, 2, 3]);
    for text in ["", "gpu", "1,", "kind(gpu", "*[", "1 2", &"(".repeat(100_000)] {
        assert_eq!(picked(text), None, "{text}");
    }
}
