//! Drives the parsers of maps and globals over any text, for the fuzzer and the tests.

use std::sync::Arc;

use super::ProgramConfig;
use super::compile::{MapDefs, Step};
use crate::program::linked::MapDef;
use crate::program::types::{BtfMember, Type, TypeKind};
use hookbench_rewrite::{Object, elf};

/// Ranges can ask for more than a fuzzer has time for.
const MAX_ENTRIES: usize = 10_000;

fn array(bytes: usize, length: usize) -> Arc<Type> {
    let element = Type::new(bytes, TypeKind::Integer);
    Type::new(bytes * length, TypeKind::Array { element, length })
}

/// `ring` has plain numbers, `maps` holds maps like it, and `vips` has one of everything:
///
/// ```c
/// struct { union { __be32 ip; __u8 ip6[16]; }; __be16 port; __u8 low : 3, high : 5;
///          enum __packed { OFF, ON = 7 } mode; struct { __u16 pair[2]; } inner; };
/// ```
pub(super) fn map_defs() -> MapDefs {
    use TypeKind::{BigEndian, Enum, Integer, Members, Unknown};
    let address = vec![
        BtfMember::new("ip", 0, None, Type::new(4, BigEndian)),
        BtfMember::new("ip6", 0, None, array(1, 16)),
    ];
    let mode = Enum(vec![("OFF".into(), 0), ("ON".into(), 7)]);
    let inner = vec![BtfMember::new("pair", 0, None, array(2, 2))];
    let vip = vec![
        BtfMember::new("", 0, None, Type::new(16, Members(address))),
        BtfMember::new("port", 128, None, Type::new(2, BigEndian)),
        BtfMember::new("low", 144, Some(3), Type::new(1, Integer)),
        BtfMember::new("high", 147, Some(5), Type::new(1, Integer)),
        BtfMember::new("mode", 152, None, Type::new(1, mode)),
        BtfMember::new("inner", 160, None, Type::new(4, Members(inner))),
    ];
    let def = |bytes, kind, inner| MapDef {
        map_type: 0,
        flags: 0,
        max_entries: 100,
        key: Type::new(4, Integer),
        value: Type::new(bytes, kind),
        special_fields: Vec::new(),
        inner,
    };
    let ring = Arc::new(def(4, Unknown, None));
    vec![
        ("vips".into(), def(24, Members(vip), None).into()),
        ("maps".into(), def(4, Unknown, Some(ring.clone())).into()),
        ("ring".into(), ring),
    ]
}

/// Panics if a parser does, or if a batch's keys and values don't pair up.
pub fn all_parsers(text: &str) {
    for map in [None, Some("vips")] {
        let mut config = ProgramConfig::default();
        drop(config.add_tail_call(text));
        drop(config.add_map_size(text));
        drop(config.add_entry(text));
        if config.add_file("file", map, text.into()).is_err()
            || config.entries > MAX_ENTRIES
            || text.matches("..").count() > 1
        {
            continue;
        }
        let Ok(compiled) = config.compiled_for(map_defs()) else {
            continue;
        };
        for step in &compiled.steps {
            if let Step::Entries(batch) = step {
                let value_bytes = if batch.map == "vips" { 24 } else { 4 };
                let values = batch.entries.keys.len() / 4 * batch.entries.values_per_key;
                assert_eq!(values * value_bytes, batch.entries.values.len());
            }
        }
    }
}

/// Sets each of an object's globals, by whatever its BTF says of them.
pub fn all_globals(object: &Object) {
    const MAX_BYTES: usize = 1 << 16;
    let globals = elf::globals(&object.bytes).unwrap_or_default();
    for global in globals.iter().filter(|global| global.size <= MAX_BYTES) {
        for setting in ["={}", "[0]=1", ".a=1"] {
            let mut config = ProgramConfig::default();
            drop(config.add_global(&format!("{}{setting}", global.name)));
            drop(config.globals_for(object));
        }
    }
}
