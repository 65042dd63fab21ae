//! Distinct types for numbers that must not be confused. Protobuf messages hold them as plain integers, and `proto`
//! gives each such field a method of the same name that returns the right type.

/// Defines a newtype over an integer, which prints as that integer.
/// It can be compared with a plain integer, but not with another such newtype.
#[macro_export]
macro_rules! number_type {
    ($(#[$attribute:meta])* $name:ident($integer:ty)) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub $integer);

        impl $name {
            pub const MIN: Self = Self(<$integer>::MIN);
            pub const MAX: Self = Self(<$integer>::MAX);
        }

        impl PartialEq<$integer> for $name {
            fn eq(&self, other: &$integer) -> bool {
                self.0 == *other
            }
        }

        impl PartialOrd<$integer> for $name {
            fn partial_cmp(&self, other: &$integer) -> Option<std::cmp::Ordering> {
                self.0.partial_cmp(other)
            }
        }

        $crate::number_type!(@format $name: Debug Display LowerHex);
    };
    // A number that counts up. A count can be added to it, and the difference of two is a count.
    ($(#[$attribute:meta])* counter $name:ident($integer:ty)) => {
        $crate::number_type!($(#[$attribute])* $name($integer));

        impl $name {
            pub fn saturating_add(self, count: $integer) -> Self {
                Self(self.0.saturating_add(count))
            }

            pub fn saturating_sub(self, count: $integer) -> Self {
                Self(self.0.saturating_sub(count))
            }

            pub fn checked_sub(self, count: $integer) -> Option<Self> {
                self.0.checked_sub(count).map(Self)
            }

            /// How far this is ahead of `earlier`, or zero if it is not ahead.
            pub fn since(self, earlier: Self) -> $integer {
                self.0.saturating_sub(earlier.0).max(0)
            }
        }

        impl std::ops::Add<$integer> for $name {
            type Output = Self;

            fn add(self, count: $integer) -> Self {
                Self(self.0 + count)
            }
        }

        impl std::ops::AddAssign<$integer> for $name {
            fn add_assign(&mut self, count: $integer) {
                self.0 += count;
            }
        }

        impl std::ops::Sub<$integer> for $name {
            type Output = Self;

            fn sub(self, count: $integer) -> Self {
                Self(self.0 - count)
            }
        }

        impl std::ops::Sub for $name {
            type Output = $integer;

            fn sub(self, earlier: Self) -> $integer {
                self.0 - earlier.0
            }
        }
    };
    (@format $name:ident: $($format:ident)*) => {$(
        impl std::fmt::$format for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::$format::fmt(&self.0, formatter)
            }
        }
    )*};
}

/// Gives protobuf messages a method for each listed field, which returns the field wrapped in its newtype.
#[macro_export]
macro_rules! typed_fields {
    ($($message:ty { $($field:ident: $kind:ident),* })*) => {$(
        impl $message {$(
            pub fn $field(&self) -> $kind {
                $kind(self.$field)
            }
        )*}
    )*};
}

number_type! {
    /// The id of a member. Operators see it in hex. No member has the id zero.
    MemberId(u64)
}

/// openraft's test suite for log stores needs this conversion to make its ids.
impl From<u64> for MemberId {
    fn from(id: u64) -> Self {
        Self(id)
    }
}

number_type! {
    /// A term of Raft, which has at most one leader.
    counter Term(u64)
}

number_type! {
    /// The position of an entry in the log.
    counter LogIndex(u64)
}
