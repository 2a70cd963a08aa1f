//! The small language inside a description's strings: expressions, types, items and map clauses.
//!
//! Square brackets follow C and OpenMP: row-major, counted from 0, `[first:length]`. Round ones follow Fortran:
//! column-major, counted from 1, `(first:last)`.

use ferry_abi::MapType;

use crate::error::{Result, listing, refuse};
use crate::expr::Operator;
use crate::item::Step;
use crate::types::{End, MAX_DEPTH};
use crate::{Dimension, Error, Expr, Item, Map, Motion, Order, Subscript, Type};

const MODIFIERS: [(&str, MapType); 3] =
    [("always", MapType::ALWAYS), ("close", MapType::CLOSE), ("present", MapType::PRESENT)];

/// What the text starts with where a common mistake stops the parser, and what to write instead.
const HINTS: [(&[&str], &str); 2] = [
    (&["->"], "make the struct itself the parameter, and pass the pointer's value for it"),
    (&["<", ">", "=", "!", "&", "|"], "expressions have only `+ - * /`, so pass a condition as an integer parameter"),
];

pub struct Parser<'t> {
    text: &'t str,
    rest: &'t str,
    depth: usize,
}

/// Applies `rule` to all of `text`.
pub fn parse<'t, T>(text: &'t str, rule: impl FnOnce(&mut Parser<'t>) -> Result<T>) -> Result<T> {
    let mut parser = Parser { text, rest: text.trim(), depth: 0 };
    let value = rule(&mut parser)?;
    if parser.rest.is_empty() {
        return Ok(value);
    }
    let hint = HINTS.iter().find(|(starts, _)| starts.iter().any(|start| parser.rest.starts_with(start)));
    parser.expected("the end").map_err(|error| match hint {
        Some((_, hint)) => Error::new(format!("{error}; {hint}")),
        None => error,
    })
}

impl<'t> Parser<'t> {
    fn expected<T>(&self, what: &str) -> Result<T> {
        let (text, rest) = (self.text.trim(), self.rest);
        match &text[..text.len() - rest.len()] {
            _ if rest.is_empty() => refuse!("expected {what} at the end of `{text:.60}`"),
            "" => refuse!("expected {what}, found `{rest:.60}`"),
            before => refuse!("expected {what} after `{:.60}`, found `{rest:.60}`", before.trim_end()),
        }
    }

    fn take_while(&mut self, belongs: impl Fn(char) -> bool) -> &'t str {
        let (token, rest) = self.rest.split_at(self.rest.find(|it| !belongs(it)).unwrap_or(self.rest.len()));
        self.rest = rest.trim_start();
        token
    }

    fn eat(&mut self, symbol: char) -> bool {
        self.rest.strip_prefix(symbol).map(|rest| self.rest = rest.trim_start()).is_some()
    }

    fn expect(&mut self, symbol: char) -> Result<()> {
        if self.eat(symbol) { Ok(()) } else { self.expected(&format!("`{symbol}`")) }
    }

    pub fn name(&mut self) -> Result<&'t str> {
        match self.rest.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_') {
            true => Ok(self.take_while(|it| it.is_ascii_alphanumeric() || matches!(it, '_' | '$'))),
            false => self.expected("a name"),
        }
    }

    /// One or more of `rule`, with commas between them.
    pub fn list<T>(&mut self, mut rule: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut values = vec![rule(self)?];
        while self.eat(',') {
            values.push(rule(self)?);
        }
        Ok(values)
    }

    pub fn expr(&mut self) -> Result<Expr> {
        self.chain([('+', Operator::Add), ('-', Operator::Subtract)], |parser| {
            parser.chain([('*', Operator::Multiply), ('/', Operator::Divide)], Self::factor)
        })
    }

    fn chain(&mut self, operators: [(char, Operator); 2], operand: fn(&mut Self) -> Result<Expr>) -> Result<Expr> {
        let mut left = operand(self)?;
        while let Some((_, operator)) = operators.into_iter().find(|&(symbol, _)| self.eat(symbol)) {
            left = left.join(operator, operand(self)?);
        }
        Ok(left)
    }

    fn factor(&mut self) -> Result<Expr> {
        let sign = if self.eat('-') { -1 } else { 1 };
        let value = if self.rest.starts_with(|first: char| first.is_ascii_digit()) {
            let digits = self.take_while(|it| it.is_ascii_alphanumeric() || it == '.');
            let Ok(value) = digits.parse::<i64>() else { refuse!("`{digits}` is not a decimal integer of 64 bits") };
            return Ok((sign * value).into());
        } else if self.eat('(') {
            self.depth += 1;
            if self.depth > MAX_DEPTH {
                refuse!("parentheses may be nested at most {MAX_DEPTH} deep");
            }
            let inner = self.expr()?;
            self.expect(')')?;
            self.depth -= 1;
            inner
        } else {
            let variable = self.name().or_else(|_| self.expected("a number or a name"))?;
            let members = std::iter::from_fn(|| self.member().transpose()).collect::<Result<Vec<_>>>()?;
            Expr::member(variable, members)
        };
        Ok(if sign < 0 { Expr::from(-1) * value } else { value })
    }

    fn member(&mut self) -> Result<Option<&'t str>> {
        (self.eat('.') || self.eat('%')).then(|| self.name()).transpose()
    }

    /// An expression, unless a delimiter comes first.
    fn bound(&mut self) -> Result<Option<Expr>> {
        (!self.rest.starts_with([':', ',', ')', ']'])).then(|| self.expr()).transpose()
    }

    /// `NAME: TYPE`
    pub fn declaration(&mut self, named: impl FnOnce(&str) -> Result<Type>) -> Result<(&'t str, Type)> {
        let name = self.name()?;
        self.expect(':')?;
        Ok((name, self.ty(named)?))
    }

    /// A name, then suffixes that each wrap what is before them.
    pub fn ty(&mut self, named: impl FnOnce(&str) -> Result<Type>) -> Result<Type> {
        let mut ty = named(self.name().or_else(|_| self.expected("a type, such as `f64`, `f64*` or `f64[n]`"))?)?;
        loop {
            ty = if self.eat('*') {
                Type::pointer(ty)?
            } else if self.eat('(') {
                self.fortran_array(ty)?
            } else if self.rest.starts_with('[') {
                let mut dimensions = Vec::new();
                while self.eat('[') {
                    dimensions.push(self.bound()?.map_or_else(|| Dimension::open(0), Dimension::extent));
                    self.expect(']')?;
                }
                Type::array(ty, Order::RowMajor, dimensions)?
            } else {
                return Ok(ty);
            };
        }
    }

    fn fortran_array(&mut self, element: Type) -> Result<Type> {
        let dimensions = self.list(|parser| {
            if parser.eat(':') {
                return Ok(None);
            }
            let upper = |parser: &mut Self| (!parser.eat('*')).then(|| parser.expr()).transpose();
            let (lower, upper) = match upper(parser)? {
                Some(lower) if parser.eat(':') => (lower, upper(parser)?),
                only => (1.into(), only),
            };
            Ok(Some(Dimension { lower, end: upper.map_or(End::Open, End::Last) }))
        })?;
        self.expect(')')?;
        match dimensions.iter().flatten().count() {
            0 => Type::allocatable(element, dimensions.len()),
            bounded if bounded == dimensions.len() => {
                Type::array(element, Order::ColumnMajor, dimensions.into_iter().flatten())
            }
            _ => refuse!("an allocatable has `:` in every dimension, and any other array in none"),
        }
    }

    fn item(&mut self) -> Result<Item> {
        let mut item = Item::new(self.name()?);
        loop {
            if let Some(member) = self.member()? {
                item = item.member(member);
            } else if self.eat('[') {
                item.steps.push(self.subscript(Order::RowMajor)?);
                self.expect(']')?;
            } else if self.eat('(') {
                item.steps.extend(self.list(|parser| parser.subscript(Order::ColumnMajor))?);
                self.expect(')')?;
            } else {
                return Ok(item);
            }
        }
    }

    fn subscript(&mut self, order: Order) -> Result<Step> {
        let first = self.bound()?;
        let subscript = if self.eat(':') {
            let end = self.bound()?.map_or(End::Open, if order == Order::RowMajor { End::Length } else { End::Last });
            Subscript { first, end: Some(end), step: self.eat(':').then(|| self.expr()).transpose()? }
        } else {
            first.map_or_else(|| self.expected("a subscript"), |index| Ok(Subscript::index(index)))?
        };
        Ok(Step::Subscript(subscript, Some(order)))
    }

    /// `[MODIFIER, ...] [MAP-TYPE] : ITEM, ...`, or only the items. An update's motion is `fixed` by its key.
    pub fn maps(&mut self, fixed: Option<Motion>) -> Result<Vec<Map>> {
        let has_prefix = self.rest.split_once(':').is_some_and(|(before, _)| !before.contains(['[', '(']));
        let (mut motion, mut modifiers) = (fixed, MapType::empty());
        while has_prefix && !self.eat(':') {
            let word = self.name()?.to_ascii_lowercase();
            if let Some((_, modifier)) = MODIFIERS.iter().find(|(known, _)| *known == word) {
                modifiers |= *modifier;
            } else if let Some(found) = Motion::ALL.into_iter().find(|motion| motion.word() == word) {
                if let Some(earlier) = motion.replace(found) {
                    refuse!("the map type is `{}` already, and cannot be `{word}` too", earlier.word());
                }
            } else {
                let (motions, modifiers) = (listing(Motion::ALL.map(Motion::word)), listing(MODIFIERS.map(|it| it.0)));
                refuse!("unknown word `{word}`; the map types are {motions}, and the modifiers {modifiers}");
            }
            self.eat(',');
        }
        let motion = motion.unwrap_or(Motion::ToFrom);
        let maps = self.list(|parser| Ok(Map { motion, modifiers, item: parser.item()? }))?;
        if self.rest.starts_with(':') {
            refuse!(r#"a string has one prefix, before its first item; write a list such as `["to: x", "from: y"]`"#);
        }
        Ok(maps)
    }
}
