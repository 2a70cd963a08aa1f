//! Integer expressions: bounds, subscripts and the numbers in clauses.

use std::fmt;

use crate::error::{Result, refuse};

/// An integer that is worked out in 64 bits when its construct runs.
///
/// It is made from constants and integer variables with `+`, `-`, `*` and `/`. Division rounds towards zero.
///
/// ```
/// # use ferry_lower::Expr;
/// let blocks = (Expr::member("grid", ["cells"]) + 255) / 256;
/// assert_eq!(blocks.to_string(), "(grid.cells+255)/256");
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Expr {
    /// In postfix order, so that no depth of nesting needs recursion.
    terms: Vec<Term>,
    text: String,
}

#[derive(Debug, Clone)]
enum Term {
    Leaf(Leaf),
    Apply(Operator),
}

#[derive(Debug, Clone)]
pub(crate) enum Leaf {
    Constant(i64),
    Load { variable: String, members: Vec<String> },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
}

impl Operator {
    pub fn apply(self, left: i64, right: i64) -> Result<i64> {
        let result = match self {
            Self::Add => left.checked_add(right),
            Self::Subtract => left.checked_sub(right),
            Self::Multiply => left.checked_mul(right),
            Self::Divide if right == 0 => refuse!("division by zero"),
            Self::Divide => left.checked_div(right),
        };
        let Some(result) = result else { refuse!("{left} {} {right} does not fit in 64 bits", self.symbol()) };
        Ok(result)
    }

    fn symbol(self) -> char {
        match self {
            Self::Add => '+',
            Self::Subtract => '-',
            Self::Multiply => '*',
            Self::Divide => '/',
        }
    }

    fn precedence(self) -> u8 {
        matches!(self, Self::Multiply | Self::Divide).into()
    }
}

impl Expr {
    /// The value of an integer parameter or global.
    pub fn variable(name: impl Into<String>) -> Self {
        Self::member(name, [""; 0])
    }

    /// The value of an integer inside a struct, reached through `members`.
    pub fn member(variable: impl Into<String>, members: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let (variable, members): (String, Vec<String>) =
            (variable.into(), members.into_iter().map(Into::into).collect());
        let text = members.iter().fold(variable.clone(), |text, member| text + "." + member);
        Self { terms: vec![Term::Leaf(Leaf::Load { variable, members })], text }
    }

    pub(crate) fn join(self, operator: Operator, right: Self) -> Self {
        let operand = |expr: Self, least: u8| match expr.terms.last() {
            Some(Term::Apply(inner)) if inner.precedence() < least => (expr.terms, format!("({})", expr.text)),
            _ => (expr.terms, expr.text),
        };
        let (mut terms, mut text) = operand(self, operator.precedence());
        let (right_terms, right_text) = operand(right, operator.precedence() + 1);
        terms.extend(right_terms.into_iter().chain([Term::Apply(operator)]));
        text.push(operator.symbol());
        Self { terms, text: text + &right_text }
    }

    pub(crate) fn evaluate<E: Evaluator>(&self, evaluator: &mut E) -> Result<E::Value> {
        let mut stack = Vec::new();
        let pop = |stack: &mut Vec<_>| stack.pop().expect("every operator has its operands");
        for term in &self.terms {
            let value = match term {
                Term::Leaf(leaf) => evaluator.leaf(leaf)?,
                Term::Apply(operator) => {
                    let right = pop(&mut stack);
                    evaluator.apply(*operator, pop(&mut stack), right)?
                }
            };
            stack.push(value);
        }
        Ok(pop(&mut stack))
    }

    /// The value, unless it depends on a variable.
    pub(crate) fn constant(&self) -> Result<Option<i64>> {
        self.evaluate(&mut Constants)
    }
}

/// Works out expressions: as constants, or as instructions.
pub(crate) trait Evaluator {
    type Value;

    fn leaf(&mut self, leaf: &Leaf) -> Result<Self::Value>;

    fn apply(&mut self, operator: Operator, left: Self::Value, right: Self::Value) -> Result<Self::Value>;
}

struct Constants;

impl Evaluator for Constants {
    type Value = Option<i64>;

    fn leaf(&mut self, leaf: &Leaf) -> Result<Option<i64>> {
        Ok(if let Leaf::Constant(value) = *leaf { Some(value) } else { None })
    }

    fn apply(&mut self, operator: Operator, left: Option<i64>, right: Option<i64>) -> Result<Option<i64>> {
        left.zip(right).map(|(left, right)| operator.apply(left, right)).transpose()
    }
}

impl From<i64> for Expr {
    fn from(value: i64) -> Self {
        Self { terms: vec![Term::Leaf(Leaf::Constant(value))], text: value.to_string() }
    }
}

impl From<i32> for Expr {
    fn from(value: i32) -> Self {
        i64::from(value).into()
    }
}

impl fmt::Display for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

macro_rules! operators {
    ($($trait:ident::$method:ident => $operator:ident,)*) => {$(
        impl<R: Into<Expr>> std::ops::$trait<R> for Expr {
            type Output = Self;

            fn $method(self, right: R) -> Self {
                self.join(Operator::$operator, right.into())
            }
        }
    )*};
}

operators! {
    Add::add => Add,
    Sub::sub => Subtract,
    Mul::mul => Multiply,
    Div::div => Divide,
}
