//! The instructions that only compute a value.

#![forbid(unsafe_code)]

use std::cmp::Ordering::{self, Equal, Greater, Less};

use super::{Formula, SHARED, WINDOW};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    Unsigned,
    Signed,
    Float,
}

#[derive(Clone, Copy)]
pub struct Type {
    class: Class,
    bits: u32,
}

impl Type {
    pub fn named(name: &str) -> Option<Self> {
        let (class, bits) = match name.split_at_checked(1)? {
            ("p", "red") => (Class::Unsigned, "1"),
            ("b" | "u", bits @ ("8" | "16" | "32" | "64")) => (Class::Unsigned, bits),
            ("s", bits @ ("8" | "16" | "32" | "64")) => (Class::Signed, bits),
            ("f", bits @ ("32" | "64")) => (Class::Float, bits),
            _ => return None,
        };
        Some(Self { class, bits: bits.parse().ok()? })
    }

    pub fn len(self) -> usize {
        self.bits as usize / 8
    }

    pub fn integer(self, register: u64) -> i128 {
        let unused = 64 - self.bits;
        match self.class {
            Class::Signed => ((register << unused) as i64 >> unused).into(),
            _ => (register << unused >> unused).into(),
        }
    }

    fn float(self, register: u64) -> f64 {
        if self.bits == 32 { f32::from_bits(register as u32).into() } else { f64::from_bits(register) }
    }

    fn rounded(self, value: f64) -> u64 {
        if self.bits == 32 { (value as f32).to_bits().into() } else { value.to_bits() }
    }

    fn saturated(self, value: f64) -> u64 {
        let magnitude = self.bits - u32::from(self.class == Class::Signed);
        let least = if self.class == Class::Signed { -1 << magnitude } else { 0 };
        (value as i128).clamp(least, (1 << magnitude) - 1) as u64
    }

    fn on_integers(self, formula: impl Fn([i128; 3]) -> i128 + Send + Sync + 'static) -> Formula {
        Box::new(move |[a, b, c]| formula([self.integer(a), self.integer(b), self.integer(c)]) as u64)
    }

    fn on_floats(self, formula: fn([f64; 3]) -> f64) -> Formula {
        Box::new(move |inputs| self.rounded(formula(inputs.map(|it| self.float(it)))))
    }
}

/// The formula of an instruction such as `["mul", "wide", "s32"]`.
pub fn formula(words: &[&str]) -> Option<Formula> {
    if words == ["isspacep", "shared"] {
        return Some(Box::new(|[address, ..]| (SHARED..SHARED + 2 * WINDOW).contains(&address).into()));
    }
    let (last, words) = words.split_last()?;
    let kind = Type::named(last)?;
    match words {
        ["mov"] | ["cvta", ..] => Some(Box::new(|[value, ..]| value)),
        ["selp"] => Some(Box::new(|[yes, no, which]| if which & 1 == 1 { yes } else { no })),
        ["setp", relation] => comparison(relation, kind),
        ["cvt", rounding @ .., to] => conversion(rounding, Type::named(to)?, kind),
        _ if kind.class == Class::Float => float_formula(words, kind),
        _ => integer_formula(words, kind),
    }
}

pub fn atomic(words: &[&str]) -> Option<Formula> {
    let [.., operation, name] = *words else { return None };
    let kind = Type::named(name)?;
    match operation {
        "exch" => Some(Box::new(|[_, new, _]| new)),
        "cas" => Some(kind.on_integers(|[old, expected, new]| if old == expected { new } else { old })),
        "inc" => Some(kind.on_integers(|[old, most, _]| if old >= most { 0 } else { old + 1 })),
        _ => formula(&[operation, name]),
    }
}

fn integer_formula(words: &[&str], kind: Type) -> Option<Formula> {
    let bits = kind.bits;
    Some(match words {
        ["add"] => Box::new(|[a, b, _]| a.wrapping_add(b)),
        ["sub"] => Box::new(|[a, b, _]| a.wrapping_sub(b)),
        ["neg"] => Box::new(|[a, ..]| a.wrapping_neg()),
        ["and"] => Box::new(|[a, b, _]| a & b),
        ["or"] => Box::new(|[a, b, _]| a | b),
        ["xor"] => Box::new(|[a, b, _]| a ^ b),
        ["not"] => Box::new(|[a, ..]| !a),
        ["mul" | "mad", "lo"] => Box::new(|[a, b, c]| a.wrapping_mul(b).wrapping_add(c)),
        ["mul" | "mad", "wide"] => {
            Box::new(move |[a, b, c]| ((kind.integer(a) * kind.integer(b)) as u64).wrapping_add(c))
        }
        ["mul", "hi"] => kind.on_integers(move |[a, b, _]| a.wrapping_mul(b) >> bits),
        ["div"] => kind.on_integers(|[a, b, _]| a.checked_div(b).unwrap_or(-1)),
        ["rem"] => kind.on_integers(|[a, b, _]| a.checked_rem(b).unwrap_or(-1)),
        ["abs"] => kind.on_integers(|[a, ..]| a.abs()),
        ["popc"] => Box::new(move |[a, ..]| (a << (64 - bits)).count_ones().into()),
        ["clz"] => Box::new(move |[a, ..]| (a << (64 - bits)).leading_zeros().min(bits).into()),
        ["brev"] => Box::new(move |[a, ..]| a.reverse_bits() >> (64 - bits)),
        ["min"] => kind.on_integers(|[a, b, _]| a.min(b)),
        ["max"] => kind.on_integers(|[a, b, _]| a.max(b)),
        ["shl"] => Box::new(|[a, distance, _]| a.unbounded_shl(distance as u32)),
        ["shr"] => Box::new(move |[a, distance, _]| kind.integer(a).unbounded_shr(distance as u32) as u64),
        ["shf", "l", "wrap"] => Box::new(|[low, high, by]| (high << 32 | low as u32 as u64) << (by % 32) >> 32),
        ["bfe"] if kind.class == Class::Unsigned => {
            kind.on_integers(|[a, first, len]| a >> (first & 0xff).min(64) & ((1 << (len & 0xff).min(64)) - 1))
        }
        _ => return None,
    })
}

fn float_formula(words: &[&str], kind: Type) -> Option<Formula> {
    let ([operation] | [operation, "rn"]) = *words else { return None };
    Some(kind.on_floats(match operation {
        "add" => |[a, b, _]| a + b,
        "sub" => |[a, b, _]| a - b,
        "mul" => |[a, b, _]| a * b,
        "div" => |[a, b, _]| a / b,
        "fma" => |[a, b, c]| a.mul_add(b, c),
        "neg" => |[a, ..]| -a,
        "abs" => |[a, ..]| a.abs(),
        "min" => |[a, b, _]| a.min(b),
        "max" => |[a, b, _]| a.max(b),
        "sqrt" => |[a, ..]| a.sqrt(),
        _ => return None,
    }))
}

fn comparison(relation: &str, kind: Type) -> Option<Formula> {
    // A `u` at the end makes it true for NaN.
    let unordered = relation.ends_with('u');
    let accepted: &[Ordering] = match relation.trim_end_matches('u') {
        "eq" => &[Equal],
        "ne" => &[Less, Greater],
        "lt" => &[Less],
        "le" => &[Less, Equal],
        "gt" => &[Greater],
        "ge" => &[Greater, Equal],
        _ => return None,
    };
    Some(Box::new(move |[a, b, _]| {
        let order = match kind.class {
            Class::Float => kind.float(a).partial_cmp(&kind.float(b)),
            _ => Some(kind.integer(a).cmp(&kind.integer(b))),
        };
        order.map_or(unordered, |order| accepted.contains(&order)).into()
    }))
}

fn conversion(rounding: &[&str], to: Type, from: Type) -> Option<Formula> {
    Some(match (rounding, to.class == Class::Float, from.class == Class::Float) {
        ([], false, false) => Box::new(move |[a, ..]| to.integer(from.integer(a) as u64) as u64),
        (["rn"], true, false) => Box::new(move |[a, ..]| to.rounded(from.integer(a) as f64)),
        (["rzi"], false, true) => Box::new(move |[a, ..]| to.saturated(from.float(a))),
        ([] | ["rn"], true, true) => Box::new(move |[a, ..]| to.rounded(from.float(a))),
        _ => return None,
    })
}
