//! The instrument against the kernel's own accounts, with a known number of frames.

use std::io::Write;

use libbpf_rs::query::{ProgInfoIter, ProgInfoQueryOptions};
use netlink_packet_route::link::XdpAttached;

use hookbench_record::model::{Family, Hook, Offloads, Side, Transport};

use crate::probe::{TimingProbe, scope};
use hookbench_net::program::Instance;
use hookbench_net::testbed::hooks::Direction;
use hookbench_net::testbed::{Testbed, UndoStack};
use hookbench_net::traffic::socket;
use hookbench_record::Histogram;
use hookbench_record::packets::Addresses;
use hookbench_rewrite::Selection;
use hookbench_rewrite::bytecode::frame::Instrumentation;

#[test_tag::tag(root, serial)]
#[test]
fn the_programs_runs_the_samples_and_the_devices_packets_are_one_number() {
    // SAFETY: the call takes no pointers. Run counts are kept until the descriptor is closed.
    let stats = unsafe { libbpf_sys::bpf_enable_stats(libbpf_sys::BPF_STATS_RUN_TIME) };
    assert!(stats >= 0, "this test needs root");
    // The second link has the same ifindexes, in other namespaces.
    let [testbed, twin] = [(); 2].map(|()| Testbed::veth(1500, Offloads::Wire, false).unwrap());
    let [mut outlet, mut twins_outlet] = [&testbed, &twin].map(|bed| {
        std::fs::File::from(socket::packet_socket(bed.sender.as_ref().unwrap(), false).unwrap())
    });
    let receiver = testbed.receiver.as_ref().unwrap();
    let mut probe = TimingProbe::new(false, true).unwrap();
    let mut settings = UndoStack::default();
    probe
        .watch(scope::of(&[(Side::Receiver, receiver)], Default::default()).unwrap())
        .unwrap();
    probe.marker.set_attached(true).unwrap();
    receiver.ensure_clsact(&mut settings).unwrap();
    let sizes: Vec<usize> = (0..1000).map(|index| 60 + index * 7 % 1455).collect();

    for arm in [Hook::Xdpgeneric, Hook::ClsBpf] {
        let (point, form) = arm.attachment().unwrap();
        let mut undo = UndoStack::default();
        let instance = Instance::new(
            &Selection::open("drop", Family::Xdp).unwrap(),
            form,
            &Default::default(),
            &receiver.netns,
        )
        .unwrap();
        let program = instance
            .load(Instrumentation {
                timing: Some(probe.timing(form.family(), false)),
                ..Instrumentation::default()
            })
            .unwrap();
        receiver.attach(point, &program, &mut undo).unwrap();
        let filters = receiver.filters(Direction::Ingress).unwrap();
        let filters: Vec<_> = filters
            .iter()
            .map(|filter| (&*filter.kind, filter.direct_action, filter.program_id))
            .collect();
        match arm {
            Hook::ClsBpf => assert_eq!(
                (receiver.xdp_program().unwrap(), filters),
                (None, vec![("bpf", true, Some(program.id))])
            ),
            _ => assert_eq!(
                (receiver.xdp_program().unwrap(), filters),
                (Some((XdpAttached::SocketBuffer, program.id)), vec![])
            ),
        }
        assert!(
            receiver
                .tcx_programs(Direction::Ingress)
                .unwrap_or_default()
                .is_empty()
        );

        let before = receiver.counters().unwrap().packets;
        probe.open_window().unwrap();
        for &size in &sizes {
            let frame = Addresses::PRIVATE.frame(Transport::Udp, size);
            outlet
                .write_all(&frame)
                .and_then(|()| twins_outlet.write_all(&frame))
                .unwrap();
        }
        std::thread::sleep(std::time::Duration::from_millis(100));
        let [sample, senders] = probe.close_window(false).unwrap();
        let mut programs = ProgInfoIter::with_query_opts(ProgInfoQueryOptions::default());
        let runs = programs.find(|info| info.id == program.id).unwrap().run_cnt;
        let arrived = receiver.counters().unwrap().packets - before;
        assert_eq!(
            [
                runs,
                arrived,
                sample.counts.seen,
                sample.counts.drop,
                sample.total.count()
            ],
            [1000; 5]
        );
        assert_eq!((sample.counts.lost, senders.counts.seen), (0, 0));
        assert_eq!(
            sample.length,
            sizes.iter().map(|&size| size as u64).collect::<Histogram>()
        );
        assert!(sample.total.sum >= sample.entry.sum);
    }
    nix::unistd::close(stats).unwrap();
}
