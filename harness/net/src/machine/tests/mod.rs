//! Which CPUs are chosen on machines that we don't have, and how they are described.

mod trees;

use std::collections::BTreeSet;

use itertools::Itertools;

use super::placement::Access;
use super::topology::{parse_list, write_list};
use super::{CpuLoad, Placement, PlacementRequest, Ticks, Topology, midr};
use hookbench_record::model::{Fact, Side};
use trees::Tree;

/// As a shell has it: on every CPU that isn't set aside.
fn usual_access(topology: &Topology) -> Access {
    let ordinary = topology.cpus().filter(|cpu| !cpu.is_reserved());
    Access {
        affinity: ordinary.map(|cpu| cpu.number).collect(),
        permitted: topology.cpus().map(|cpu| cpu.number).collect(),
        memory_nodes: [0, 1, 2].into(),
    }
}

fn load_on(busy: &[usize]) -> CpuLoad {
    let stat = |ticks| {
        Ticks::parse(
            &busy
                .iter()
                .map(|cpu| format!("cpu{cpu} {ticks} 0 0 0"))
                .join("\n"),
        )
    };
    stat(10).since(&stat(0))
}

fn place(topology: &'static Topology, wish: PlacementRequest, busy: &[usize]) -> Placement {
    Placement::new(topology, &usual_access(topology), &wish, load_on(busy)).unwrap()
}

fn pair(placement: &Placement) -> [usize; 2] {
    [placement.cpus.sender, placement.cpus.receiver]
}

fn described(topology: &Topology, cpu: usize) -> String {
    topology
        .facts_of(&[cpu].into())
        .iter()
        .map(|(name, value)| format!("{name}: {value}"))
        .join("; ")
}

#[test]
fn a_hybrid_laptop_works_on_a_fast_core_and_describes_that() {
    let laptop = Tree::hybrid_laptop().read();
    let placement = place(laptop, PlacementRequest::default(), &[]);
    assert_eq!((pair(&placement), placement.node), ([3, 7], None));
    assert_eq!(
        described(laptop, 3),
        "caches: L1 48 KiB, L2 2 MiB, L3 24 MiB; governor: performance; core: performance core of up to 4.8 GHz"
    );
    assert_eq!(
        described(laptop, 13),
        "caches: L1 32 KiB, L2 2 MiB; governor: powersave; core: efficiency core of up to 2.5 GHz"
    );
    let others = placement.for_other_threads(&[3], &[7]);
    assert_eq!(write_list(others), "0-1,4-5,8-13");
}

#[test]
fn a_busy_sibling_moves_the_work_to_a_like_core_and_never_to_a_slow_one() {
    let laptop = Tree::hybrid_laptop().read();
    assert_eq!(
        pair(&place(laptop, PlacementRequest::default(), &[2])),
        [7, 5]
    );
    assert_eq!(
        pair(&place(laptop, PlacementRequest::default(), &[0, 2, 4, 6])),
        [3, 7]
    );
}

#[test]
fn a_server_keeps_work_and_memory_on_the_devices_node() {
    let server = Tree::two_socket_server().read();
    let private = place(server, PlacementRequest::default(), &[]);
    assert_eq!((pair(&private), private.node), ([31, 30], Some(1)));
    assert_eq!(
        write_list(private.for_other_threads(&[31], &[30])),
        "8-13,24-29"
    );

    let device = PlacementRequest {
        side: Some(Side::Receiver),
        node: Some(0),
        ..PlacementRequest::default()
    };
    let placement = place(server, device, &[]);
    assert_eq!((pair(&placement), placement.node), ([22, 23], Some(0)));
    assert_eq!(server.summary("Xeon"), "32 x Xeon, NUMA nodes 0-1");
    assert_eq!(placement.cpu(23).largest_cache_bytes(), 105 << 20);
}

#[test]
fn senders_get_a_core_each_before_any_shares_one() {
    let server = Tree::two_socket_server().read();
    let cpus = place(server, PlacementRequest::default(), &[]).for_threads(17);
    assert_eq!(write_list(cpus[..8].iter().copied().sorted()), "24-31");
    assert_eq!(write_list(cpus[8..16].iter().copied().sorted()), "16-23");
    assert_eq!(server.cpu(cpus[16]).unwrap().node, Some(1));
}

#[test]
fn an_isolated_cpu_is_taken_while_it_is_idle() {
    let server = Tree::two_socket_server()
        .write("system/cpu/isolated", "2-3,18-19")
        .read();
    let placement = place(server, PlacementRequest::default(), &[]);
    assert_eq!((pair(&placement), placement.node), ([19, 18], Some(0)));
    assert_eq!(
        server.facts_of(&[19].into()).get(Fact::Core).unwrap(),
        "isolated"
    );
    assert_eq!(
        write_list(placement.for_other_threads(&[19], &[])),
        "0-1,4-7,16-17,20-23"
    );

    let of_both = server.facts_of(&[0, 19].into());
    assert_eq!(
        of_both.get(Fact::Core).unwrap(),
        "isolated and not isolated"
    );
    assert!(!server.common_facts().has(Fact::Core));

    assert_eq!(
        place(server, PlacementRequest::default(), &[3]).cpus.sender,
        18
    );
    assert_eq!(
        place(server, PlacementRequest::default(), &[2, 3])
            .cpus
            .sender,
        31
    );
    assert_eq!(
        pair(&place(
            server,
            PlacementRequest {
                cpus: &[3],
                ..PlacementRequest::default()
            },
            &[]
        )),
        [3, 3]
    );
}

#[test]
fn taskset_confines_the_default_and_a_cpuset_confines_every_choice() {
    let server = Tree::two_socket_server()
        .write("system/cpu/isolated", "2-3")
        .read();
    let confined = Access {
        affinity: [4, 5].into(),
        permitted: (2..8).collect(),
        ..usual_access(server)
    };
    let place = |cpus| {
        Placement::new(
            server,
            &confined,
            &PlacementRequest {
                cpus,
                ..PlacementRequest::default()
            },
            CpuLoad::default(),
        )
    };
    assert_eq!(pair(&place(&[]).unwrap()), [5, 4]);
    assert_eq!(pair(&place(&[2, 7]).unwrap()), [2, 7]);
    assert_eq!(
        place(&[8]).err().unwrap().to_string(),
        "--cpus takes one or two of the CPUs 2-7"
    );
}

#[test]
fn a_cpu_that_is_offline_is_neither_counted_nor_chosen() {
    let server = Tree::arm64_server().of_cpu(15, "online", 0).read();
    assert_eq!(
        pair(&place(server, PlacementRequest::default(), &[])),
        [14, 13]
    );
    assert_eq!(server.cpus().len(), 15);
}

#[test]
fn an_arm64_server_is_named_and_a_node_without_memory_is_passed_over() {
    let server = Tree::arm64_server().read();
    assert_eq!(
        server.summary("unknown model"),
        "16 x Arm Neoverse N1, NUMA nodes 0-2"
    );
    assert_eq!(described(server, 15), "caches: L1 64 KiB, L2 1 MiB");
    assert_eq!(midr::name("0x00000000410fd990").unwrap(), "Arm part 0xd99");

    let access = Access {
        memory_nodes: [0].into(),
        ..usual_access(server)
    };
    let place = |cpus| {
        Placement::new(
            server,
            &access,
            &PlacementRequest {
                cpus,
                ..PlacementRequest::default()
            },
            CpuLoad::default(),
        )
        .unwrap()
    };
    assert_eq!((pair(&place(&[])), place(&[15]).node), ([7, 6], Some(0)));
    assert!(
        place(&[15]).has_remote_memory(&[15].into()) && !place(&[]).has_remote_memory(&[7].into())
    );
}

#[test]
fn whatever_the_load_and_the_affinity_our_threads_keep_to_it_and_off_the_working_core() {
    let mut random = fastrand::Rng::with_seed(1);
    for tree in [
        Tree::hybrid_laptop(),
        Tree::two_socket_server(),
        Tree::arm64_server(),
    ] {
        let topology = tree.read();
        let core = |cpu: usize| topology.cpu(cpu).unwrap().core;
        for _ in 0..300 {
            let mut some = || {
                let count = random.usize(1..=topology.cpus().len());
                BTreeSet::from_iter(random.choose_multiple(0..topology.cpus().len(), count))
            };
            let (affinity, busy) = (some(), Vec::from_iter(some()));
            assert_eq!(parse_list(&write_list(affinity.iter().copied())), affinity);
            let access = Access {
                affinity: affinity.clone(),
                ..usual_access(topology)
            };
            let placement = Placement::new(
                topology,
                &access,
                &PlacementRequest::default(),
                load_on(&busy),
            )
            .unwrap();
            let [sender, receiver] = pair(&placement);
            let others = placement.for_other_threads(&[sender], &[]);
            assert!(affinity.contains(&sender) && affinity.contains(&receiver));
            assert!(!others.is_empty() && others.is_subset(&affinity));
            if affinity.iter().any(|&cpu| core(cpu) != core(sender)) {
                assert!(
                    others
                        .iter()
                        .chain([&receiver])
                        .all(|&cpu| core(cpu) != core(sender))
                );
            }
        }
    }
}
