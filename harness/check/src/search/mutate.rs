//! The mutations: those that should flip a comparison or make a lookup hit, and random ones.

use itertools::Itertools;

use crate::frames;
use hookbench_record::packets::ETHERNET_BYTES;

/// Of a generated frame.
pub const MAX_FRAME_BYTES: usize = 1514;
/// The widest operand of a comparison.
const MAX_FIELD_BYTES: usize = 8;
/// A value that depends on more fields than this is a checksum or a hash.
const MAX_FIELDS: usize = 4;
/// The branch distances to aim for: equality, and one to either side.
const NEAR: [i64; 3] = [0, 1, -1];

/// `sources` are the sorted offsets of the bytes that affect the branch distance. Each run of them is
/// treated as an integer, in either byte order, that is added to one of the operands.
pub fn for_comparison(frame: &[u8], distance: i64, sources: &[usize]) -> Vec<Vec<u8>> {
    let runs = sources.chunk_by(|a, b| a + 1 == *b);
    let fields = runs
        .flat_map(|run| run.chunks(MAX_FIELD_BYTES))
        .collect_vec();
    if fields.len() > MAX_FIELDS {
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

/// For a short field that is shifted or masked before it is compared: every value of each byte.
pub fn exhaustively(frame: &[u8], sources: &[usize]) -> Vec<Vec<u8>> {
    const MAX_BYTES: usize = 2;
    if sources.len() > MAX_BYTES {
        return Vec::new();
    }
    let with_byte =
        |(&at, value): (&usize, u8)| [&frame[..at], &[value], &frame[at + 1..]].concat();
    let choices = sources.iter().cartesian_product(0..=u8::MAX);
    choices.map(with_byte).collect()
}

/// `slope` is what one more byte in the frame adds to the branch distance.
pub fn for_bounds_check(frame: &[u8], distance: i64, slope: i64) -> Vec<Vec<u8>> {
    let Some(excess) = distance.checked_div(slope) else {
        return Vec::new();
    };
    NEAR.iter()
        .flat_map(|step| usize::try_from((frame.len() as i64 + step).saturating_sub(excess)))
        .filter(|length| (ETHERNET_BYTES..=MAX_FRAME_BYTES).contains(length))
        .map(|length| frames::resized(frame, length))
        .collect()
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

/// For what no comparison leads to, such as a carry in a checksum.
pub fn randomly(parent: &[u8], rng: &mut fastrand::Rng) -> Vec<u8> {
    const PAYLOAD_BYTES: usize = 16;
    let mut frame = parent.to_vec();
    if rng.u8(..6) == 0 {
        let short = (2 * frames::payload_at(parent)).min(MAX_FRAME_BYTES);
        let longest = if rng.bool() { MAX_FRAME_BYTES } else { short };
        frame.resize(rng.usize(ETHERNET_BYTES..=longest), frames::PADDING);
    }
    let end = frame.len().min(frames::payload_at(&frame) + PAYLOAD_BYTES);
    for _ in 0..rng.usize(1..4) {
        let start = rng.usize(..end);
        let field = &mut frame[start..end.min(start + (1 << rng.u8(..3)))];
        match rng.u8(..4) {
            0 => field.fill(0),
            1 => field.fill(0xff),
            _ => rng.fill(field),
        }
    }
    frame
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
        let frames = for_bounds_check(&[0; 100], 42 - 100, -1);
        assert_eq!(frames.iter().map(Vec::len).collect_vec(), [42, 43, 41]);
        assert!(for_bounds_check(&[0; 100], 5, 0).is_empty());
    }
}
