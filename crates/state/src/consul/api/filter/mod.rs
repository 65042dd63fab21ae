//! Consul's filter expressions, which select among the JSON records of a list.

mod condition;
mod expression;
mod shape;
#[cfg(test)]
mod tests;
mod tokens;

use serde_json::Value;

use self::expression::Expression;
pub use self::shape::Shape;

pub const FILTER_BYTES_MAX: usize = 4096;

pub struct Filter(Option<Expression>);

impl Filter {
    /// Reads a filter for records of `shape`. An empty text accepts them all.
    pub fn parse(text: &str, shape: Shape) -> Result<Self, String> {
        if text.is_empty() {
            return Ok(Self(None));
        }
        if text.len() > FILTER_BYTES_MAX {
            return Err(format!("it is longer than {FILTER_BYTES_MAX} bytes"));
        }
        Expression::parse(tokens::split(text)?, shape).map(|expression| Self(Some(expression)))
    }

    /// Without an expression, `record` is never called.
    pub fn accepts(&self, record: impl FnOnce() -> Value) -> bool {
        self.0.as_ref().is_none_or(|expression| expression.holds(&record()))
    }
}
