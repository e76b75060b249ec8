//! The facts about a machine, a case or an arm that some code reads back.

use super::{ChecksumSeen, Family, Field, LayoutSeen, PayloadSeen, TapPathSeen};

// Of a machine.
pub const KERNEL: Field<String> = Field::new("kernel");

// Of a case.
pub const WRITTEN_FOR: Field<Family> = Field::new("written for");

// Of an arm.
pub const ATTACHED: Field<String> = Field::new("attached");
pub const TAP_PATH: Field<TapPathSeen> = Field::new("tap path");
pub const PAYLOAD: Field<PayloadSeen> = Field::new("payload");
pub const CHECKSUM: Field<ChecksumSeen> = Field::new("checksum");
pub const LAYOUT: Field<LayoutSeen> = Field::new("layout");
