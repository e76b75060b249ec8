//! Finds each line of a program in an earlier version of it, where its number may differ.

use std::collections::{BTreeSet, HashMap};

use itertools::Itertools;

use hookbench_record::model::SourceLine;

/// Pairs an older and a newer line that have the same text. Either is `None` where the other has
/// no counterpart.
///
/// A line whose text is unique on both sides is an anchor. Among lines that read alike, the counterpart
/// follows the same anchor if one does, at the nearest distance from it.
pub fn counterparts<'a>(
    older: &BTreeSet<&'a SourceLine>,
    newer: &BTreeSet<&'a SourceLine>,
) -> Vec<[Option<&'a SourceLine>; 2]> {
    let by_text = |lines: &BTreeSet<&'a SourceLine>| {
        let lines = lines.iter().copied();
        lines.into_group_map_by(|line| line.text.as_str())
    };
    let (olds, news) = (by_text(older), by_text(newer));
    let is_anchor = |line: &SourceLine| {
        let text = line.text.as_str();
        let counts = [&olds, &news].map(|lines| lines.get(text).map(Vec::len));
        !text.is_empty() && counts == [Some(1); 2]
    };
    // The text of the last anchor up to a line, and how far that is from it.
    let position_in = |lines: &BTreeSet<&'a SourceLine>, line: &'a SourceLine| {
        let earlier = lines.range::<&SourceLine, _>(..=line).rev();
        let mut earlier = earlier.take_while(|other| other.file == line.file);
        match earlier.find(|other| is_anchor(other)) {
            Some(anchor) => (anchor.text.as_str(), line.number - anchor.number),
            None => ("", line.number),
        }
    };
    let with_position = |&old| (old, position_in(older, old));
    let old_positions: HashMap<_, _> = older.iter().map(with_position).collect();
    let mut candidates = Vec::new();
    for &new in newer {
        let (anchor, distance) = position_in(newer, new);
        for &old in olds.get(new.text.as_str()).into_iter().flatten() {
            let (own_anchor, own_distance) = old_positions[old];
            let misfit = (own_anchor != anchor, own_distance.abs_diff(distance));
            // Without its text, a line is known only by its position.
            if misfit == (false, 0) || !new.text.is_empty() {
                candidates.push((misfit, old, new));
            }
        }
    }
    candidates.sort();

    let (mut older, mut newer) = (older.clone(), newer.clone());
    let mut pairs = Vec::new();
    for (_, old, new) in candidates {
        if older.contains(old) && newer.remove(new) {
            older.remove(old);
            pairs.push([Some(old), Some(new)]);
        }
    }
    pairs.extend(older.into_iter().map(|old| [Some(old), None]));
    pairs.extend(newer.into_iter().map(|new| [None, Some(new)]));
    pairs
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paired(older: &[(u32, &str)], newer: &[(u32, &str)]) -> Vec<[Option<u32>; 2]> {
        let [older, newer] = [("v1.c", older), ("v2.c", newer)].map(|(file, lines)| {
            let line = |&(number, text): &(u32, &str)| SourceLine {
                file: file.into(),
                number,
                text: text.into(),
            };
            lines.iter().map(line).collect_vec()
        });
        let pairs = counterparts(&older.iter().collect(), &newer.iter().collect());
        let numbers = |pair: [Option<&SourceLine>; 2]| pair.map(|line| Some(line?.number));
        pairs.into_iter().map(numbers).sorted().collect()
    }

    #[test]
    fn a_line_is_found_after_it_has_moved_and_a_new_twin_of_it_is_new() {
        let older = [(10, "parse();"), (11, "count();"), (20, "gone();")];
        let newer = [(11, "count();"), (15, "parse();"), (16, "count();")];
        assert_eq!(
            paired(&older, &newer),
            [
                [None, Some(11)],
                [Some(10), Some(15)],
                [Some(11), Some(16)],
                [Some(20), None]
            ]
        );
    }

    #[test]
    fn lines_without_text_pair_by_number_alone() {
        assert_eq!(
            paired(&[(3, ""), (4, "")], &[(4, ""), (5, "")]),
            [[None, Some(5)], [Some(3), None], [Some(4), Some(4)]]
        );
    }
}
