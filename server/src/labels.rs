//! Enums whose variants are the values of a metric's label.

/// Declares the enum with `ALL`, which is indexed by `variant as usize`, and `label()`.
macro_rules! labels {
    ($(#[$doc:meta])* pub enum $name:ident { $($variant:ident => $label:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name {
            $($variant,)+
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            pub fn label(self) -> &'static str {
                match self {
                    $(Self::$variant => $label,)+
                }
            }
        }
    };
}
