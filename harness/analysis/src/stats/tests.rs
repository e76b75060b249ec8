//! The statistics on made-up rounds whose truth is known.

use super::{
    ArmStats, BatchUnit, Batches, BinFilter, Difference, Estimate, Series, Significance,
    Uncertainty,
};
use super::{Bimodal, rounds_by_distance};
use hookbench_record::model::{ArmName, Hook, Key, Metric, Stat};
use hookbench_record::{ArmResult, Case, Clock, Counts, Round, Sample};

const TRIALS: usize = 2000;
const CLOCK: Clock = Clock {
    unit: hookbench_record::model::Unit::Ns,
    read_cost: 20.0,
    resolution: 1.0,
};

fn normal(rng: &mut fastrand::Rng) -> f64 {
    (0..12).map(|_| rng.f64()).sum::<f64>() - 6.0
}

/// Rounds about zero, with this lag-1 correlation, and with an offset of this size for each block.
fn rounds(
    rng: &mut fastrand::Rng,
    blocks: &[usize],
    correlation: f64,
    bias: f64,
) -> Vec<Option<f64>> {
    let mut values = Vec::new();
    let mut state = normal(rng);
    for &length in blocks {
        let offset = bias * normal(rng);
        for _ in 0..length {
            state = correlation * state + (1.0 - correlation * correlation).sqrt() * normal(rng);
            values.push(Some(state + offset));
        }
    }
    values
}

fn batches(blocks: &[usize], are_recorded: bool) -> Batches {
    let all: Vec<usize> = (0..blocks.iter().sum()).collect();
    let blocks = if are_recorded {
        blocks.to_vec()
    } else {
        Vec::new()
    };
    let case = Case {
        blocks,
        ..Case::default()
    };
    Batches::new(&case, &all)
}

/// The percentage of intervals that hold the truth.
fn coverage(blocks: &[usize], are_recorded: bool, correlation: f64, bias: f64) -> usize {
    let mut rng = fastrand::Rng::with_seed(4);
    let batches = batches(blocks, are_recorded);
    let holds = |_: &usize| {
        let values = rounds(&mut rng, blocks, correlation, bias);
        let estimate = Series::mean_of(&batches, &values).unwrap().estimate();
        estimate.value.abs() <= estimate.margin.unwrap()
    };
    100 * (0..TRIALS).filter(holds).count() / TRIALS
}

#[test]
fn the_interval_covers_correlated_rounds_and_per_setup_bias() {
    for rounds_per_block in [2, 3, 10] {
        for bias in [0.0, 1.0, 3.0] {
            let found = coverage(&[rounds_per_block; 12], true, 0.8, bias);
            println!("12 blocks of {rounds_per_block}, bias {bias}: {found}%");
            assert!(found >= 90, "{rounds_per_block} {bias}: {found}%");
        }
    }
}

#[test]
fn it_covers_a_result_without_blocks() {
    assert!(coverage(&[30], false, 0.8, 0.0) >= 90);
}

#[test]
fn it_is_not_needlessly_wide_for_independent_rounds() {
    assert!((93..=97).contains(&coverage(&[3; 12], true, 0.0, 0.0)));
}

#[test]
fn pairing_sees_through_drift_and_seldom_finds_what_is_not_there() {
    let mut rng = fastrand::Rng::with_seed(5);
    let blocks = [3; 12];
    let batches = batches(&blocks, true);
    let mut found_with = |true_difference: f64| {
        let differs = |_: &usize| {
            let drift = rounds(&mut rng, &blocks, 0.8, 0.0);
            let [a, b] = [true_difference, 0.0].map(|shift| {
                let own = rounds(&mut rng, &blocks, 0.0, 1.0);
                let add = |(own, drift): (&Option<f64>, &Option<f64>)| {
                    Some(shift + (*own)? + 10.0 * (*drift)?)
                };
                let values: Vec<_> = own.iter().zip(&drift).map(add).collect();
                Series::mean_of(&batches, &values).unwrap()
            });
            let (estimate, base) = (a.minus(&b).unwrap().estimate(), b.value);
            Difference { estimate, base }.differs()
        };
        100 * (0..TRIALS).filter(differs).count() / TRIALS
    };
    assert!(found_with(0.0) <= 7);
    assert!(found_with(5.0) >= 90);
}

#[test]
fn matches_a_worked_example() {
    // Three batches of one round; their variance is 4, and t with 2 degrees of freedom 4.3027.
    let values = [Some(1.0), Some(3.0), Some(5.0)];
    let found = Series::mean_of(&batches(&[1; 3], true), &values)
        .unwrap()
        .estimate();
    assert_eq!(found.value, 3.0);
    assert!((found.margin.unwrap() - 4.3027 * (4.0f64 / 3.0).sqrt()).abs() < 1e-3);
    let one_round = Series::mean_of(&batches(&[1], true), &values)
        .unwrap()
        .estimate();
    assert_eq!(one_round.margin, None);
}

#[test]
fn a_family_of_intervals_is_wider_than_one() {
    let uncertainty = Uncertainty {
        variance: 1.0,
        freedom: 6.0,
    };
    assert!((uncertainty.margin_among(1) - 2.447).abs() < 1e-3);
    assert!((uncertainty.margin_among(5) - 3.707).abs() < 1e-3);
}

#[test]
fn batches_hold_whole_blocks_or_whole_runs() {
    let mut case = Case {
        blocks: vec![2, 1, 2, 1, 2],
        ..Case::default()
    };
    let counted = [0, 1, 2, 3, 4, 5, 7];
    let of_blocks = Batches::new(&case, &counted);
    assert_eq!(
        of_blocks.groups,
        [vec![0, 1, 2], vec![3, 4], vec![5], vec![7]]
    );
    assert_eq!(of_blocks.unit, BatchUnit::Blocks(5));
    case.runs = vec![3, 3, 2];
    assert_eq!(
        Batches::new(&case, &counted).groups,
        [vec![0, 1, 2], vec![3, 4, 5], vec![7]]
    );
}

#[test]
fn batches_share_out_the_quiet_time_and_not_the_rounds() {
    let case = Case {
        blocks: vec![1; 14],
        ..Case::default()
    };
    let quiet_time = [0, 0, 1, 1, 0, 2, 2, 1, 1, 2, 2, 2, 2, 0].map(f64::from);
    let batches = Batches::of_quiet_windows(&case, &Vec::from_iter(0..14), &quiet_time);
    let lengths = Vec::from_iter(batches.groups.iter().map(Vec::len));
    assert_eq!(lengths, [5, 1, 1, 2, 1, 1, 1, 2]);
    assert_eq!(batches.unit, BatchUnit::Blocks(10));
}

#[test]
fn a_block_with_little_quiet_time_is_no_batch_of_its_own() {
    let lengths = |quiet_time: &[u8]| {
        let case = Case {
            blocks: vec![1; quiet_time.len()],
            ..Case::default()
        };
        let rounds = Vec::from_iter(0..quiet_time.len());
        let quiet_time = Vec::from_iter(quiet_time.iter().copied().map(f64::from));
        let batches = Batches::of_quiet_windows(&case, &rounds, &quiet_time);
        assert_eq!(Vec::from_iter(batches.rounds()), rounds);
        Vec::from_iter(batches.groups.iter().map(Vec::len))
    };
    assert_eq!(lengths(&[1, 12, 12, 1, 9, 12, 12, 1]), [2, 1, 2, 1, 2]);
    assert_eq!(lengths(&[1, 1, 40, 1]), [2, 1, 1]);
}

#[test]
fn the_interval_covers_blocks_of_unequal_quiet_time() {
    let mut rng = fastrand::Rng::with_seed(6);
    let case = Case {
        blocks: vec![1; 10],
        ..Case::default()
    };
    let holds = |_: &usize| {
        let windows = [(); 10].map(|()| f64::from(rng.u8(1..=12)));
        let parts = windows.map(|count| {
            let mean = 0.3 * normal(&mut rng) + normal(&mut rng) / count.sqrt();
            Some([mean * count, count])
        });
        let batches = Batches::of_quiet_windows(&case, &Vec::from_iter(0..10), &windows);
        let estimate = Series::ratio_of(&batches, &parts).unwrap().estimate();
        estimate.value.abs() <= estimate.margin.unwrap()
    };
    let found = 100 * (0..TRIALS).filter(holds).count() / TRIALS;
    assert!((93..=98).contains(&found), "{found}%");
}

#[test]
fn a_difference_has_three_answers() {
    let answer = |value, margin| {
        Difference {
            estimate: Estimate { value, margin },
            base: 100.0,
        }
        .significance()
    };
    assert_eq!(answer(-3.0, Some(2.0)), Significance::Differs);
    assert_eq!(answer(1.0, Some(2.0)), Significance::Equivalent);
    assert_eq!(answer(4.9, Some(5.0)), Significance::Inconclusive);
    assert_eq!(answer(20.0, Some(30.0)), Significance::Inconclusive);
    assert_eq!(answer(262.0, None), Significance::Inconclusive);
}

/// A case whose arms have these packets' times in each round.
fn case_of(arms: &[Vec<Vec<u64>>]) -> Case {
    let round = |times: &Vec<u64>| {
        let counts = Counts {
            seen: times.len() as u64,
            ..Counts::default()
        };
        let entry = times.iter().copied().collect();
        Round {
            receiver: Some(Box::new(Sample {
                counts,
                entry,
                ..Sample::default()
            })),
            ..Round::default()
        }
    };
    let arm = |rounds: &Vec<Vec<u64>>| ArmResult {
        rounds: rounds.iter().map(round).collect(),
        ..ArmResult::new(ArmName::of(Hook::ClsBpf))
    };
    Case {
        arms: arms.iter().map(arm).collect(),
        ..Case::default()
    }
}

#[test]
fn a_tail_is_of_all_the_packets_and_is_withheld_without_enough_beyond_it() {
    // One round in ten has a stall, which holds 2% of all the packets.
    let mut rounds = vec![vec![100; 500]; 10];
    rounds[3][..100].fill(200);
    let case = case_of(&[rounds]);
    let all: Vec<usize> = (0..10).collect();
    let batches = Batches::new(&case, &all);
    let summary = ArmStats::of_case(
        &case,
        &case.params,
        &CLOCK,
        &batches,
        BinFilter::WholeRounds,
    )
    .remove(0);
    let key = |stat| Key::receiver(Metric::Entry, stat);
    assert_eq!(summary.value(key(Stat::P99)).unwrap().round(), 200.0);
    assert!(!summary.has(key(Stat::P999)));
}

#[test]
fn no_round_is_left_out_of_a_mean_for_its_value() {
    let mut values = vec![Some(100.0); 20];
    values[7] = Some(2100.0);
    let mean = Series::mean_of(&batches(&[5; 4], true), &values).unwrap();
    assert_eq!(mean.value, 200.0);
}

/// Thirty rounds' times, as `level` gives them, with 2% of noise.
fn times(rng: &mut fastrand::Rng, mut level: impl FnMut(usize) -> f64) -> Vec<f64> {
    (0..30)
        .map(|round| level(round) * (1.0 + 0.02 * normal(rng)))
        .collect()
}

#[test]
fn two_modes_are_found_with_their_rounds() {
    let mut rng = fastrand::Rng::with_seed(6);
    for step_at in 3..=27 {
        let level = |round| if round < step_at { 430.0 } else { 830.0 };
        let found = Bimodal::find(&times(&mut rng, level)).unwrap();
        assert_eq!(found.counts, [step_at, 30 - step_at]);
        assert!((found.medians[1] / 830.0 - 1.0).abs() < 0.05);
    }
}

#[test]
fn noise_drift_and_a_spoiled_round_are_no_second_mode() {
    let mut rng = fastrand::Rng::with_seed(8);
    let mut noise = fastrand::Rng::with_seed(9);
    let mut false_levels = 0;
    for _ in 0..800 {
        let noisy = times(&mut rng, |_| 400.0 * (0.2 * normal(&mut noise)).exp());
        let drifting = times(&mut rng, |round| 300.0 + 5.0 * round as f64);
        let spoiled = times(&mut rng, |round| if round == 9 { 3000.0 } else { 300.0 });
        let all = [noisy, drifting, spoiled];
        false_levels += all
            .iter()
            .filter_map(|values| Bimodal::find(values))
            .count();
    }
    assert!(false_levels <= 24, "{false_levels} of 2400");
}

#[test]
fn rounds_at_different_distances_are_never_together() {
    let distances = [
        [240.0, 250.0],
        [45.0, 50.0],
        [48.0, 235.0],
        [230.0, 245.0],
        [33.0, 36.0],
        [62.0, 66.0],
    ];
    assert_eq!(rounds_by_distance(&distances), [vec![1, 4, 5], vec![0, 3]]);
}
