//! The types that selectors walk through.

/// The type of a record or of one of its fields. It says which selectors exist, even if there is no record to look at.
#[derive(Clone, Copy)]
pub enum Shape {
    Text,
    Number,
    Flag,
    List(&'static Shape),
    Map(&'static Shape),
    Record(&'static [(&'static str, Shape)]),
}

impl Shape {
    /// The type that one step of a selector leads to. A step passes through a list to its items.
    pub(super) fn step(self, name: &str) -> Option<Shape> {
        match self {
            Self::Text | Self::Number | Self::Flag => None,
            Self::List(item) => item.step(name),
            Self::Map(value) => Some(*value),
            Self::Record(fields) => fields.iter().find(|(field, _)| *field == name).map(|(_, shape)| *shape),
        }
    }
}
