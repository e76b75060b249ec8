//! Words a difference in one entry of a map, or in a global, by its fields.

use itertools::Itertools;

use hookbench_net::program::fields::Field;
use hookbench_net::program::maps::Layout;
use hookbench_rewrite::hex;

/// Of a value with more, only those that differ are shown, and no more than this.
const MAX_FIELDS: usize = 12;

/// The entry in the original and in the other form.
pub struct DifferingEntry<'a> {
    pub layouts: [&'a Layout; 2],
    /// `None` for a global.
    pub key: Option<&'a [u8]>,
    /// A per-CPU map's are concatenated.
    pub values: [Option<&'a [u8]>; 2],
}

impl DifferingEntry<'_> {
    /// What differs, to follow the map's name, and what each form has there. `is_stable` says whether the
    /// control agrees with the original at an offset.
    pub fn describe(&self, is_stable: impl Fn(usize) -> bool) -> (String, [String; 2]) {
        let [own, theirs] = self.layouts;
        let mut place = String::new();
        if let Some(key) = self.key {
            // The key may be one that only the other form has.
            let of = self.layouts[usize::from(self.values[0].is_none())];
            place = format!(", key {}", literal(&of.key.fields(), key));
        }
        let byte = |form: usize, at: usize| self.values[form].and_then(|all| all.get(at));
        let differs =
            |at: usize| byte(0, at).unwrap_or(&0) != byte(1, at).unwrap_or(&0) && is_stable(at);
        let length = self.values.iter().flatten().map(|all| all.len()).max();
        let first = (0..length.unwrap_or(0)).find(|&at| differs(at));
        let is_per_cpu = own.is_per_cpu || theirs.is_per_cpu;
        let cpu = first
            .filter(|_| is_per_cpu)
            .map_or(0, |at| at / own.value.bytes);
        if is_per_cpu {
            place += &format!(", CPU {cpu}");
        }
        let values = [0, 1].map(|form| self.value(form, cpu));
        let mut fields = self.layouts.map(|of| of.value.fields());
        if let ([Some(a), Some(b)], Some(first)) = (&values, first)
            && own.value.bytes == theirs.value.bytes
        {
            let start = cpu * own.value.bytes;
            // Bitfields share their bytes.
            let is_different = |field: &Field| {
                field.byte_range().any(|at| differs(start + at)) && field.text(a) != field.text(b)
            };
            let different = fields[0].iter().filter(|field| is_different(field));
            let names = different.map(|field| field.path.as_str()).collect_vec();
            match names[..] {
                [""] => {}
                [] => {
                    let at = first % own.value.bytes;
                    let sides = [a, b].map(|value| format!("hex:{}", hex(&value[at..=at])));
                    return (format!("{place}, padding at offset {at}"), sides);
                }
                [name] => place += &format!(", field {name}"),
                _ => place += &format!(", fields {}", list(names.iter())),
            }
            for fields in fields.iter_mut().filter(|all| all.len() > MAX_FIELDS) {
                fields.retain(is_different);
            }
        }
        let side = |form: usize| match &values[form] {
            Some(value) => literal(&fields[form], value),
            None => "absent".into(),
        };
        (place, [0, 1].map(side))
    }

    /// An array's dump omits the values that are zero.
    fn value(&self, form: usize, cpu: usize) -> Option<Vec<u8>> {
        let layout = self.layouts[form];
        let copy = if layout.is_per_cpu { cpu } else { 0 };
        match self.values[form] {
            Some(all) => all.chunks(layout.value.bytes).nth(copy).map(Vec::from),
            None => layout.is_array.then(|| vec![0; layout.value.bytes]),
        }
    }
}

fn literal(fields: &[Field], whole: &[u8]) -> String {
    let assignment = |field: &Field| format!("{}={}", field.path, field.text(whole));
    match fields {
        [only] if only.path.is_empty() => only.text(whole),
        _ => format!("{{{}}}", list(fields.iter().map(assignment))),
    }
}

fn list(mut items: impl Iterator<Item: std::fmt::Display>) -> String {
    let shown = items.by_ref().take(MAX_FIELDS).join(", ");
    shown + items.next().map_or("", |_| ", ...")
}

#[cfg(test)]
mod tests {
    use super::*;
    use hookbench_net::program::types::{BtfMember, Type, TypeKind};

    /// Its value has a one-byte field at each of these offsets, and four bytes or more.
    fn layout(offsets: impl Iterator<Item = usize> + Clone, is_array: bool) -> Layout {
        let byte = || Type::new(1, TypeKind::Integer);
        let member = |at| BtfMember::new(&format!("f{at}"), 8 * at, None, byte());
        let bytes = offsets.clone().count().max(4);
        Layout {
            key: byte(),
            value: Type::new(bytes, TypeKind::Members(offsets.map(member).collect())),
            is_per_cpu: false,
            is_array,
        }
    }

    fn described(of: &Layout, values: [Option<&[u8]>; 2], unstable: usize) -> String {
        let (layouts, key) = ([of, of], Some(&[7][..]));
        let entry = DifferingEntry {
            layouts,
            key,
            values,
        };
        let (place, [own, theirs]) = entry.describe(|at| at != unstable);
        format!("{place}: {own} {theirs}")
    }

    #[test]
    fn a_field_in_which_the_control_differs_is_not_named() {
        let values = [Some(&[1, 2, 3, 0][..]), Some(&[9, 2, 4, 0])];
        assert_eq!(
            described(&layout(0..3, false), values, 0),
            ", key 7, field f2: {f0=1, f1=2, f2=3} {f0=9, f1=2, f2=4}"
        );
    }

    #[test]
    fn a_missing_entry_is_zero_only_in_an_array() {
        let values = [None, Some(&[0, 5, 0, 0][..])];
        assert_eq!(
            described(&layout(0..2, true), values, 9),
            ", key 7, field f1: {f0=0, f1=0} {f0=0, f1=5}"
        );
        assert_eq!(
            described(&layout(0..2, false), values, 9),
            ", key 7: absent {f0=0, f1=5}"
        );
    }

    #[test]
    fn the_cpu_that_differs_is_the_one_shown() {
        let mut of = layout(0..2, true);
        of.is_per_cpu = true;
        let values = [Some(&[0, 0, 0, 0, 1, 2, 0, 0][..]), None];
        assert_eq!(
            described(&of, values, 9),
            ", key 7, CPU 1, fields f0, f1: {f0=1, f1=2} {f0=0, f1=0}"
        );
    }

    #[test]
    fn a_difference_is_shown_in_padding_and_late_in_a_long_value() {
        assert_eq!(
            described(&layout(0..2, true), [Some(&[0, 0, 0, 8]), None], 9),
            ", key 7, padding at offset 3: hex:08 hex:00"
        );
        let late = [vec![0; 99], vec![1]].concat();
        assert_eq!(
            described(&layout(0..100, true), [Some(&late), None], 9),
            ", key 7, field f99: {f99=1} {f99=0}"
        );
    }
}
