//! The settings by which a result names a case.

use serde::{Deserialize, Serialize};

use super::{
    Cache, Checksum, Framing, Generator, Ip, KeyValues, Link, Offloads, ProgramName, Receiver,
    Switch, TapPath, Traffic,
};

macro_rules! params {
    ($($(#[$doc:meta])* $field:ident: $kind:ty,)*) => {
        /// A setting is `None` where it doesn't apply, or was left as the device has it.
        #[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
        #[serde(rename_all = "kebab-case", deny_unknown_fields)]
        pub struct Params {
            $($(#[$doc])* #[serde(skip_serializing_if = "Option::is_none")] pub $field: Option<$kind>,)*
        }

        impl Params {
            /// As the CSV's `params` column has them: each under the name of its option.
            pub fn as_text(&self) -> KeyValues {
                let mut all = KeyValues::default();
                $(all.set_if_some(stringify!($field).replace('_', "-"), self.$field.as_ref());)*
                all
            }
        }
    };
}

params! {
    /// Only in a result of `vm`.
    kernel: String,
    nic: String,
    traffic: Traffic,
    program: ProgramName,
    baseline: ProgramName,
    tc_program: ProgramName,
    link: Link,
    forward: Switch,
    mtu: usize,
    size: usize,
    offloads: Offloads,
    cache: Cache,
    tap_path: TapPath,
    generator: Generator,
    receiver: Receiver,
    batch: usize,
    rate: f64,
    flows: u32,
    ip: Ip,
    vlan: u16,
    threads: usize,
    scatter_gather: Switch,
    checksum: Checksum,
    need_wakeup: Switch,
    busy_poll: Switch,
}

impl Params {
    pub fn framing(&self) -> Framing {
        Framing::new(self.ip, self.vlan)
    }
}
