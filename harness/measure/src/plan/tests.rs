//! What options come to.

use std::time::Duration;

use super::{RunOptions, plan_run};
use hookbench_record::model::{Cache, Generator, Link, RunCase, TapPath, Traffic};

fn cases(options: &RunOptions) -> Vec<RunCase> {
    let plan = plan_run(options).unwrap();
    plan.run_work()
        .flat_map(|work| work.cases.clone())
        .collect()
}

#[test]
fn each_kind_of_traffic_gets_its_own_defaults() {
    let traffic = ["tcp-stream", "udp-rr", "xsk", "pcap:a"].map(|name| name.parse().unwrap());
    let options = RunOptions {
        traffic: traffic.into(),
        ..RunOptions::defaults()
    };
    let found: Vec<_> = cases(&options)
        .iter()
        .map(|case| (case.generator, case.size, case.batch))
        .collect();
    let expected = [
        (Some(Generator::Netperf), Some(1514), 32),
        (Some(Generator::Netperf), Some(64), 1),
        (Some(Generator::Builtin), Some(1514), 32),
        (None, None, 32),
    ];
    assert_eq!(found, expected);
}

#[test]
fn a_tap_tries_both_paths_with_small_built_in_frames() {
    let found = cases(&RunOptions {
        link: Link::Tap,
        ..RunOptions::defaults()
    });
    let paths: Vec<_> = found.iter().map(|case| case.tap_path).collect();
    assert_eq!(paths, [Some(TapPath::Fast), Some(TapPath::Slow)]);
    assert!(
        found
            .iter()
            .all(|case| case.size == Some(64) && !case.uses_netperf())
    );
}

#[test]
fn netperf_is_never_replaced_when_it_was_asked_for() {
    let shaped = RunOptions {
        traffic: vec![Traffic::UdpStream],
        batches: vec![8],
        ..RunOptions::defaults()
    };
    assert!(!cases(&shaped)[0].uses_netperf());
    let insisting = RunOptions {
        generator: Some(Generator::Netperf),
        ..shaped
    };
    let error = plan_run(&insisting).unwrap_err();
    assert!(error.to_string().contains("need --generator builtin"));
}

fn refusal(options: &RunOptions) -> String {
    plan_run(options).unwrap_err().to_string()
}

#[test]
fn the_cache_is_hot_unless_two_cpus_are_named() {
    for (cpus, cache) in [
        (vec![], Cache::Hot),
        (vec![1, 1], Cache::Hot),
        (vec![0, 1], Cache::Remote),
    ] {
        let mut options = RunOptions::defaults();
        options.shared.cpus = cpus;
        assert_eq!(cases(&options)[0].cache, Some(cache));
    }
    let one_cpu = RunOptions {
        caches: vec![Cache::Remote],
        has_two_cpus: false,
        ..RunOptions::defaults()
    };
    assert!(refusal(&one_cpu).contains("needs two CPUs"));
}

#[test]
fn traffic_that_cannot_be_cold_is_refused_or_left_out_by_name() {
    let mut options = RunOptions {
        traffic: vec![Traffic::Xsk],
        caches: vec![Cache::Hot, Cache::Cold],
        ..RunOptions::defaults()
    };
    assert!(refusal(&options).contains("xsk can't have --cache cold: AF_XDP copies"));
    options.traffic.push(Traffic::TcpStream);
    let plan = plan_run(&options).unwrap();
    assert_eq!(plan.case_count(), 3);
    assert!(
        plan.left_out[0]
            .to_string()
            .contains("xsk can't have --cache cold")
    );
    options.caches = vec![Cache::Cold];
    assert!(refusal(&options).contains("xsk can't have --cache cold"));
    options.traffic = vec![Traffic::UdpStream];
    options.reads_spliced_datagrams = true;
    assert!(refusal(&options).contains("before Linux 6.5"));
}

#[test]
fn the_sizes_and_cache_states_on_one_cpu_share_a_job() {
    let options = RunOptions {
        sizes: vec![256, 512, 1514],
        caches: vec![Cache::Hot, Cache::Cold, Cache::Remote],
        ..RunOptions::defaults()
    };
    let plan = plan_run(&options).unwrap();
    let cases_per_job: Vec<usize> = plan.run_work().map(|work| work.cases.len()).collect();
    assert_eq!(cases_per_job, [6, 3]);
}

#[test]
fn a_duration_that_the_pace_rules_out_is_refused_at_once() {
    let mut options = RunOptions {
        traffic: vec![Traffic::Xsk],
        batches: vec![32],
        ..RunOptions::defaults()
    };
    options.shared.rate = Some(100.0);
    options.shared.effort.duration = Some(Duration::from_secs(2));
    assert!(
        refusal(&options).contains("--duration 2s is too short"),
        "{}",
        refusal(&options)
    );
    options.shared.rate = Some(100_000.0);
    assert!(plan_run(&options).is_ok());
}

#[test]
fn a_plan_whose_result_would_be_too_large_is_refused() {
    let plan = |sizes: &[usize], adjust: fn(&mut super::Effort)| {
        let mut options = RunOptions::defaults();
        options.sizes = sizes.into();
        adjust(&mut options.shared.effort);
        plan_run(&options)
    };
    plan(&[1514], |effort| effort.rounds = Some(10_000)).unwrap();
    let error = plan(&[256, 1514], |effort| effort.rounds = Some(10_000)).unwrap_err();
    assert!(
        error.to_string().contains("the limit is 256 MiB"),
        "{error}"
    );
    let sizes = Vec::from_iter(200..230);
    plan(&sizes, |effort| {
        effort.duration = Some(std::time::Duration::from_secs(86_400))
    })
    .unwrap();
}
