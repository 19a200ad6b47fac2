//! The `muster.v1` protocol, and the names, tokens and TLS identities that both ends share.

pub mod capability;
pub mod changes;
pub mod digest;
pub mod encoding;
pub mod exec;
pub mod identity;
mod instance;
#[cfg(feature = "log")]
pub mod log;
pub mod name;
mod phase;
pub mod secret;
pub mod task;
pub mod text;
pub mod token;
pub mod trust;

pub mod address;
#[cfg(feature = "transport")]
mod channel;
#[cfg(feature = "transport")]
pub mod dial;
#[cfg(feature = "transport")]
pub mod partial;
#[cfg(feature = "transport")]
pub mod refusal;
#[cfg(feature = "transport")]
pub mod tls;

pub use address::{CoordinatorAddress, Host};
pub use digest::Digest;
pub use identity::Identity;
pub use name::{NodeName, OperatorName, PoolName};
pub use secret::Secret;
pub use token::PoolToken;

/// Generated from `proto/muster/v1`.
#[allow(clippy::large_enum_variant, reason = "generated code")]
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/muster.v1.rs"));

    /// The protocol as an encoded `FileDescriptorSet`, for reflection.
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
}

/// Makes a type with `FromStr` and `Display` a string in stored and user-written files.
#[macro_export]
macro_rules! serde_as_string {
    ($type:ty) => {
        impl ::serde::Serialize for $type {
            fn serialize<S: ::serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> ::serde::Deserialize<'de> for $type {
            fn deserialize<D: ::serde::Deserializer<'de>>(
                deserializer: D,
            ) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?
                    .parse()
                    .map_err(::serde::de::Error::custom)
            }
        }
    };
}
