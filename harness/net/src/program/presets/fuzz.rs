//! Drives the parsers of maps and globals over any text, for the fuzzer and the tests.

use std::sync::Arc;

use super::compile::Step;
use super::{Presets, Shapes};
use crate::program::Shape;
use crate::program::types::{Field, Kind, Type};
use hookbench_rewrite::{Object, elf};

/// Ranges can ask for more than a fuzzer has time for.
const MOST_ENTRIES: usize = 10_000;

fn integer(bytes: usize, is_network_order: bool) -> Arc<Type> {
    Arc::new(Type {
        bytes,
        kind: Kind::Integer { is_network_order },
    })
}

fn array(element: Arc<Type>, length: usize) -> Arc<Type> {
    Arc::new(Type {
        bytes: element.bytes * length,
        kind: Kind::Array { element, length },
    })
}

fn fields(bytes: usize, fields: Vec<(&str, usize, Option<usize>, Arc<Type>)>) -> Arc<Type> {
    let field = |(name, bit_offset, bits, of): (&str, _, _, _)| Field {
        name: name.into(),
        bit_offset,
        bits,
        of,
    };
    Arc::new(Type {
        bytes,
        kind: Kind::Fields(fields.into_iter().map(field).collect()),
    })
}

/// `ring` has plain numbers, `maps` holds maps like it, and `vips` has one of everything:
///
/// ```c
/// struct { union { __be32 ip; __u8 ip6[16]; }; __be16 port; __u8 low : 3, high : 5;
///          enum __packed { OFF, ON = 7 } mode; struct { __u16 pair[2]; } inner; };
/// ```
pub(super) fn shapes() -> Shapes {
    let address = fields(
        16,
        vec![
            ("ip", 0, None, integer(4, true)),
            ("ip6", 0, None, array(integer(1, false), 16)),
        ],
    );
    let mode = Arc::new(Type {
        bytes: 1,
        kind: Kind::Enum(vec![("OFF".into(), 0), ("ON".into(), 7)]),
    });
    let inner = fields(4, vec![("pair", 0, None, array(integer(2, false), 2))]);
    let vip = fields(
        24,
        vec![
            ("", 0, None, address),
            ("port", 128, None, integer(2, true)),
            ("low", 144, Some(3), integer(1, false)),
            ("high", 147, Some(5), integer(1, false)),
            ("mode", 152, None, mode),
            ("inner", 160, None, inner),
        ],
    );
    let shape = |value, inner| Shape {
        map_type: 0,
        flags: 0,
        max_entries: 100,
        key: integer(4, false),
        value,
        inner,
    };
    let ring = Arc::new(shape(Type::unknown(4), None));
    vec![
        ("vips".into(), shape(vip, None).into()),
        (
            "maps".into(),
            shape(Type::unknown(4), Some(ring.clone())).into(),
        ),
        ("ring".into(), ring),
    ]
}

/// Panics if a parser does, or if a batch's keys and values don't pair up.
pub fn all_parsers(text: &str) {
    for map in [None, Some("vips")] {
        let mut presets = Presets::default();
        drop((
            presets.add_tail_call(text),
            presets.add_map_size(text),
            presets.add_entry(text),
        ));
        if presets.add_file("file", map, text).is_err()
            || presets.entries > MOST_ENTRIES
            || text.matches("..").count() > 1
        {
            continue;
        }
        let Ok(compiled) = presets.compiled_for(shapes()) else {
            continue;
        };
        for step in &compiled.steps {
            if let Step::Entries(batch) = step {
                let value_bytes = if batch.map == "vips" { 24 } else { 4 };
                assert_eq!(
                    batch.keys.len() / 4 * value_bytes * batch.values_per_key,
                    batch.values.len()
                );
            }
        }
    }
}

/// Sets each of an object's globals, by whatever its BTF says of them.
pub fn all_globals(object: &Object) {
    const MOST_BYTES: usize = 1 << 16;
    let globals = elf::globals(&object.bytes).unwrap_or_default();
    for global in globals.iter().filter(|global| global.size <= MOST_BYTES) {
        for setting in ["={}", "[0]=1", ".a=1"] {
            let mut presets = Presets::default();
            drop(presets.add_global(&format!("{}{setting}", global.name)));
            drop(presets.globals_for(object));
        }
    }
}
