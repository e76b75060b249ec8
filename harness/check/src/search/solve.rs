//! From what probing has shown of a packet's bytes, the packets that should turn a comparison or
//! make a lookup succeed.

use itertools::Itertools;

/// The longest number that a program compares at once.
const WIDEST_FIELD: usize = 8;
/// A value that more fields than this bear on is a sum or a hash.
const MOST_FIELDS: usize = 4;
/// Onto the other operand, and to either side of it.
const NEAR: [i64; 3] = [0, 1, -1];

/// `distance` is between the operands, and `sources` are the offsets of the bytes that bear on it, in order.
///
/// It takes each run of those bytes for a number in either byte order, that is added to an operand.
pub fn for_comparison(frame: &[u8], distance: i64, sources: &[usize]) -> Vec<Vec<u8>> {
    let runs = sources.chunk_by(|a, b| a + 1 == *b);
    let fields = runs.flat_map(|run| run.chunks(WIDEST_FIELD)).collect_vec();
    if fields.len() > MOST_FIELDS {
        return Vec::new();
    }
    let mut candidates = Vec::new();
    for (field, is_big_endian) in fields.into_iter().cartesian_product([true, false]) {
        let mut lowest_first = field.to_vec();
        if is_big_endian {
            lowest_first.reverse();
        }
        let number = lowest_first
            .iter()
            .rfold(0, |number, &at| number << 8 | i64::from(frame[at]));
        for (step, sign) in NEAR.into_iter().cartesian_product([-1, 1]) {
            let moved = number
                .wrapping_add(distance.wrapping_mul(sign))
                .wrapping_add(step);
            let mut candidate = frame.to_vec();
            for (&at, byte) in lowest_first.iter().zip(moved.to_le_bytes()) {
                candidate[at] = byte;
            }
            candidates.push(candidate);
        }
    }
    candidates
}

/// For a field that is shifted or masked on its way: every value of each of its bytes, if they are few.
pub fn exhaustively(frame: &[u8], sources: &[usize]) -> Vec<Vec<u8>> {
    const MOST_BYTES: usize = 2;
    if sources.len() > MOST_BYTES {
        return Vec::new();
    }
    let with = |(&at, value): (&usize, u8)| {
        let mut candidate = frame.to_vec();
        candidate[at] = value;
        candidate
    };
    sources
        .iter()
        .cartesian_product(0..=u8::MAX)
        .map(with)
        .collect()
}

/// `slope` is what one more byte in the packet adds to the distance.
pub fn lengths(length: usize, distance: i64, slope: i64) -> Vec<usize> {
    let Some(excess) = distance.checked_div(slope) else {
        return Vec::new();
    };
    let near = NEAR
        .into_iter()
        .map(|step| (length as i64 + step).saturating_sub(excess));
    near.filter_map(|length| length.try_into().ok()).collect()
}

/// `copies` pairs an offset in the key with the one in the frame that it is copied from.
pub fn for_lookup(frame: &[u8], copies: &[(usize, usize)], key: &[u8]) -> Vec<u8> {
    let mut candidate = frame.to_vec();
    for &(in_key, in_frame) in copies {
        if let Some(&byte) = key.get(in_key) {
            candidate[in_frame] = byte;
        }
    }
    candidate
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_with_an_offset_is_brought_to_its_constant_and_to_either_side() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let frame: Vec<u8> = (0..40).map(|_| rng.u8(..)).collect();
            let (at, width, is_big_endian) = (rng.usize(..30), rng.usize(1..=4), rng.bool());
            let sources = (at..at + width).collect_vec();
            let field = |frame: &[u8]| {
                let bytes = frame[at..at + width].iter().map(|&byte| i64::from(byte));
                match is_big_endian {
                    true => bytes.fold(0, |number, byte| number << 8 | byte),
                    false => bytes.rfold(0, |number, byte| number << 8 | byte),
                }
            };
            let (wanted, sign) = (
                rng.i64(1..(1 << (8 * width)) - 1),
                if rng.bool() { 1 } else { -1 },
            );
            let distance = |frame: &[u8]| sign * (field(frame) - wanted);
            let candidates = for_comparison(&frame, distance(&frame), &sources);
            for near in NEAR {
                assert!(candidates.iter().any(|frame| distance(frame) == near));
            }
        }
    }

    #[test]
    fn a_bounds_check_gets_the_lengths_around_its_bound() {
        // data + 42 against data_end, in 100 bytes.
        assert_eq!(lengths(100, 42 - 100, -1), [42, 43, 41]);
        assert!(lengths(100, 5, 0).is_empty());
    }
}
