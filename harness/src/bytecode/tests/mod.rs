//! Generates programs, and has the kernel show that the rewrite keeps their behaviour.

mod ipv4;

use libbpf_sys as k;

use super::adapter::{self, Margins};
use super::op::{self, FP, Op, R0, R1, R2, R3, R6, R9, Reg, Target, tc, xdp, xdp_md};
use super::to_tc::Chain;
use super::usage::{Reach, Usage};
use super::{Code, Function, Shims, Symbols, coverage, fuzz, passthrough, to_tc, to_xdp};
use crate::model::Family;
use crate::sys::bpf::{Load, Program};

/// Everything that a program learns is mixed into this register.
const SUM: Reg = R9;

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Register(Reg),
    Slot(i16),
}

struct Generator {
    rng: fastrand::Rng,
    functions: Vec<Function>,
}

fn fetch(context: Place, to: Reg) -> Op {
    match context {
        Place::Register(reg) => op::mov(to, reg),
        Place::Slot(slot) => op::load(k::BPF_DW, to, FP, slot),
    }
}

fn put(place: Place, from: Reg) -> Op {
    match place {
        Place::Register(reg) => op::mov(reg, from),
        Place::Slot(slot) => op::store(k::BPF_DW, FP, slot, from),
    }
}

fn mix(reg: Reg) -> Vec<Op> {
    vec![
        op::alu_imm(k::BPF_MUL, SUM, 31),
        op::alu(k::BPF_ADD, SUM, reg),
    ]
}

fn stack_pointer(reg: Reg, offset: i16) -> Vec<Op> {
    vec![
        op::mov(reg, FP),
        op::alu_imm(k::BPF_ADD, reg, offset.into()),
    ]
}

/// `guard` ends in a jump, which is pointed past `body`.
fn guarded(mut guard: Vec<Op>, body: Vec<Op>) -> Vec<Op> {
    let end = guard.len() + body.len();
    guard.last_mut().unwrap().target = Target::Op(end);
    op::append(&mut guard, body);
    guard
}

/// Runs `body` with r2 at the packet, if the packet has that many bytes.
fn with_packet(context: Place, bytes: i32, body: Vec<Op>) -> Vec<Op> {
    let check = vec![
        fetch(context, R1),
        op::load(k::BPF_W, R2, R1, xdp_md::DATA),
        op::load(k::BPF_W, R1, R1, xdp_md::DATA_END),
        op::mov(R3, R2),
        op::alu_imm(k::BPF_ADD, R3, bytes),
        op::jump_if_above(R3, R1, 0),
    ];
    guarded(check, body)
}

impl Generator {
    fn program(seed: u64) -> Code {
        let mut generator = Self {
            rng: fastrand::Rng::with_seed(seed),
            functions: Vec::new(),
        };
        generator.function(vec![op::set(SUM, 1)], R1, 0);
        Code {
            functions: generator.functions,
        }
    }

    fn place(&mut self) -> Place {
        if self.rng.bool() {
            Place::Register(self.rng.u8(R6..SUM))
        } else {
            Place::Slot(-8 * self.rng.i16(1..5))
        }
    }

    /// `entry` leaves the context in `context_in`.
    fn function(&mut self, entry: Vec<Op>, context_in: Reg, depth: u32) -> usize {
        let index = self.functions.len();
        let context = self.place();
        self.functions.push(Function::default());
        let body = self.block(context, depth, depth == 0);
        let ending = if depth == 0 {
            self.ending(context)
        } else {
            vec![op::mov(R0, SUM), op::exit()]
        };
        self.functions[index] = Function::new(op::concat([
            entry,
            vec![put(context, context_in)],
            body,
            ending,
        ]));
        index
    }

    /// Shows the sum in the packet, and returns a verdict that depends on it.
    fn ending(&mut self, context: Place) -> Vec<Op> {
        let verdicts = [xdp::ABORTED, xdp::DROP, xdp::PASS, xdp::TX, 77, xdp::PASS];
        let table = [0, 1, 2].map(|case| (case, verdicts[self.rng.usize(..verdicts.len())]));
        let show = with_packet(context, 24, vec![op::store(k::BPF_DW, R2, 16, SUM)]);
        op::concat([
            show,
            vec![op::alu_imm(k::BPF_AND, SUM, 7)],
            op::translate(R0, SUM, &table, xdp::PASS),
            vec![op::exit()],
        ])
    }

    /// Ends with the context where it began.
    fn block(&mut self, home: Place, depth: u32, may_end: bool) -> Vec<Op> {
        let mut ops = Vec::new();
        let mut context = home;
        for _ in 0..self.rng.usize(1..6) {
            let step = self.step(&mut context, depth, may_end);
            op::append(&mut ops, step);
        }
        op::concat([ops, vec![fetch(context, R0), put(home, R0)]])
    }

    fn step(&mut self, context: &mut Place, depth: u32, may_end: bool) -> Vec<Op> {
        let at = self.rng.i16(14..70);
        let scratch = self.rng.u8(0..6);
        let from = *context;
        let unless_bit = vec![op::jump_if(k::BPF_JSET, SUM, 1 << self.rng.u32(..6), 0)];
        match self.rng.u8(..if depth < 3 { 10 } else { 6 }) {
            0 => {
                // Where the context was there is now another pointer, read at xdp_md's offsets.
                *context = self.place();
                let decoy = [
                    stack_pointer(R2, -64),
                    vec![
                        op::store(k::BPF_DW, R2, 0, SUM),
                        op::store(k::BPF_DW, R2, 8, SUM),
                        put(from, R2),
                    ],
                ];
                let read = vec![
                    fetch(from, R3),
                    op::load(k::BPF_W, R3, R3, 4 * self.rng.i16(0..4)),
                ];
                op::concat([
                    vec![fetch(from, R0)],
                    decoy.concat(),
                    read,
                    mix(R3),
                    vec![put(*context, R0)],
                ])
            }
            1 => {
                let field = [xdp_md::INGRESS_IFINDEX, xdp_md::RX_QUEUE_INDEX][self.rng.usize(..2)];
                op::concat([
                    vec![
                        fetch(from, scratch),
                        op::load(k::BPF_W, scratch, scratch, field),
                    ],
                    mix(scratch),
                ])
            }
            2 | 3 => with_packet(
                from,
                i32::from(at) + 1,
                op::concat([vec![op::load(k::BPF_B, R0, R2, at)], mix(R0)]),
            ),
            4 => with_packet(
                from,
                i32::from(at) + 1,
                vec![op::store(k::BPF_B, R2, at, SUM)],
            ),
            5 => op::concat([
                vec![
                    fetch(from, R1),
                    op::call_helper(k::BPF_FUNC_xdp_get_buff_len),
                ],
                mix(R0),
            ]),
            6 if may_end => {
                let ending = self.ending(from);
                guarded(unless_bit, ending)
            }
            6 | 7 => {
                let body = self.block(from, depth + 1, may_end);
                guarded(unless_bit, body)
            }
            8 => {
                let argument = self.rng.u8(2..6);
                let callee = self.function(vec![op::mov(SUM, R1)], argument, depth + 1);
                op::concat([
                    vec![
                        fetch(from, argument),
                        op::mov(R1, SUM),
                        op::call_function(callee),
                    ],
                    mix(R0),
                ])
            }
            _ => {
                // The callee finds the context in a struct on our stack.
                let callee = self.function(
                    vec![op::mov(SUM, R1), op::load(k::BPF_DW, R2, R2, 8)],
                    R2,
                    depth + 1,
                );
                let call = vec![op::mov(R1, SUM), op::call_function(callee)];
                op::concat([
                    vec![fetch(from, R0), op::store(k::BPF_DW, FP, -40, R0)],
                    stack_pointer(R2, -48),
                    call,
                    mix(R0),
                ])
            }
        }
    }
}

fn load(code: Code, runs_at: Family) -> Program {
    let encoded = code.encode().unwrap();
    let insns = bytemuck::cast_slice(&encoded.insns);
    let program_type = if runs_at == Family::Xdp {
        k::BPF_PROG_TYPE_XDP
    } else {
        k::BPF_PROG_TYPE_SCHED_CLS
    };
    Program::load(&Load {
        program_type,
        license: "GPL",
        insns,
        ..Load::default()
    })
    .unwrap()
}

#[test]
fn as_root_the_rewrite_keeps_the_behaviour_of_generated_programs() {
    let mut verdicts = std::collections::BTreeSet::new();
    let mut went_back = 0;
    for seed in 0..300 {
        let code = Generator::program(seed);
        let shims = Shims::idle();
        let mut translated =
            to_tc::translate(&code, &Symbols::default(), &shims, Chain::default()).unwrap();
        // XDP has no queue_mapping, so those that read the queue can't make the way back.
        let back = to_xdp::translate(&translated, &Symbols::default())
            .ok()
            .map(|back| load(back.code, Family::Xdp));
        let usage = Usage::of(&[&code], &Symbols::default()).unwrap();
        adapter::adapt(&mut translated, &usage, adapter::Pulled::always(0), &shims);
        let original = load(code, Family::Xdp);
        let at_tc = load(translated, Family::Tc);
        went_back += u32::from(back.is_some());
        let mut rng = fastrand::Rng::with_seed(seed);
        for _ in 0..10 {
            let mut frame: Vec<u8> = (0..rng.usize(16..90)).map(|_| rng.u8(..)).collect();
            frame[12..14].copy_from_slice(&[0x88, 0xb5]);
            let wanted = original.test_run(&frame).unwrap();
            let found = at_tc.test_run(&frame).unwrap();
            let mapped = match wanted.returned as i32 {
                xdp::PASS => tc::UNSPEC,
                xdp::TX => tc::REDIRECT,
                _ => tc::SHOT,
            };
            assert_eq!(
                (found.returned as i32, &found.frame),
                (mapped, &wanted.frame),
                "seed {seed}"
            );
            if let Some(found) = back.as_ref().map(|back| back.test_run(&frame).unwrap()) {
                assert_eq!(
                    (found.returned, found.frame),
                    (wanted.returned, wanted.frame),
                    "seed {seed}, back at XDP"
                );
            }
            verdicts.insert(wanted.returned);
        }
    }
    assert!(
        verdicts.len() == 5 && went_back > 50,
        "{verdicts:?} {went_back}"
    );
}

#[test]
fn the_reach_is_the_furthest_bounds_check_wherever_the_context_has_been() {
    for seed in 0..300 {
        let code = Generator::program(seed);
        // As `with_packet` writes them.
        let is_a_check = |op: &&Op| **op == op::alu_imm(k::BPF_ADD, R3, op.imm);
        let furthest = code.ops().filter(is_a_check).map(|op| op.imm as u32).max();
        let usage = Usage::of(&[&code], &Symbols::default()).unwrap();
        assert_eq!(usage.reach, Reach::Bytes(furthest.unwrap()), "seed {seed}");
    }
}

#[test]
fn no_pass_panics_on_damaged_programs() {
    let mut rng = fastrand::Rng::with_seed(8);
    for seed in 0..2000 {
        let code = Generator::program(seed);
        let encoded = Generator::program(seed).encode().unwrap();
        assert_eq!(
            Code::decode(&encoded).unwrap().encode().unwrap().insns,
            encoded.insns
        );
        assert!(coverage::instrument(&code, Margins::default(), 1, 0).is_ok());
        let mut bytes: Vec<u8> = bytemuck::cast_slice(&encoded.insns).to_vec();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..bytes.len());
            bytes[at] ^= 1 << rng.u8(..8);
        }
        fuzz::all_passes(&bytes);
    }
}

fn single(ops: Vec<Op>) -> Code {
    Code {
        functions: vec![Function::new(ops)],
    }
}

#[test]
fn a_pointer_that_may_be_the_context_is_refused() {
    let either = guarded(
        vec![
            op::load(k::BPF_W, R2, R1, 12),
            op::jump_if(k::BPF_JEQ, R2, 1, 0),
        ],
        stack_pointer(R1, -16),
    );
    let code = single(op::concat([
        either,
        vec![op::load(k::BPF_W, R0, R1, 12), op::exit()],
    ]));
    let refusal =
        to_tc::translate(&code, &Symbols::default(), &Shims::idle(), Chain::default()).unwrap_err();
    assert!(refusal.reason.contains("may or may not be the context"));
}

/// Of a program that keeps 20 in a stack slot, runs `change`, and then checks the packet for as many bytes as r2 says.
fn reach_after(change: Vec<Op>) -> Reach {
    let keep = vec![
        op::mov(R6, R1),
        op::set(R2, 20),
        op::store(k::BPF_DW, FP, -16, R2),
    ];
    let check = vec![
        op::load(k::BPF_W, R3, R6, xdp_md::DATA),
        op::load(k::BPF_W, R1, R6, xdp_md::DATA_END),
        op::alu(k::BPF_ADD, R3, R2),
        op::set(R0, xdp::PASS),
        op::jump_if_above(R3, R1, 5),
        op::exit(),
    ];
    let code = single(op::concat([keep, change, check]));
    Usage::of(&[&code], &Symbols::default()).unwrap().reach
}

#[test]
fn a_bound_is_given_up_when_something_may_have_changed_it() {
    let fill = op::load(k::BPF_DW, R2, FP, -16);
    assert_eq!(reach_after(vec![fill]), Reach::Bytes(20));
    let by_a_helper = [
        stack_pointer(R1, -16),
        vec![op::call_helper(k::BPF_FUNC_probe_read_kernel), fill],
    ];
    let from_above = [
        stack_pointer(R1, -8),
        vec![
            op::load(k::BPF_W, R3, R6, xdp_md::RX_QUEUE_INDEX),
            op::alu_imm(k::BPF_MUL, R3, -8),
            op::alu(k::BPF_ADD, R1, R3),
            op::store(k::BPF_DW, R1, 0, R3),
            fill,
        ],
    ];
    let by_load_acquire = Op {
        code: (k::BPF_STX | k::BPF_ATOMIC | k::BPF_DW) as u8,
        imm: k::BPF_LOAD_ACQ as i32,
        off: -32,
        ..fill
    };
    let from_beyond_the_frame = [
        stack_pointer(R1, 8),
        vec![
            op::alu_imm(k::BPF_ADD, R1, -24),
            op::load(k::BPF_W, R3, R6, xdp_md::RX_QUEUE_INDEX),
            op::store(k::BPF_DW, R1, 0, R3),
            fill,
        ],
    ];
    let through_a_doubtful_pointer = [
        stack_pointer(R1, -16),
        vec![op::load(k::BPF_W, R3, R6, xdp_md::RX_QUEUE_INDEX)],
        op::when(R3, 0, vec![op::mov(R1, R6)]),
        vec![op::call_helper(k::BPF_FUNC_probe_read_kernel), fill],
    ];
    for change in [
        from_beyond_the_frame.concat(),
        op::concat(through_a_doubtful_pointer),
        by_a_helper.concat(),
        from_above.concat(),
        vec![by_load_acquire],
    ] {
        assert_eq!(reach_after(change), Reach::Unbounded);
    }
}

#[test]
fn only_a_program_that_passes_everything_unchanged_is_harmless() {
    let judge = |body| {
        passthrough::possible_harm(
            &single(op::concat([
                vec![op::set(SUM, 0), op::mov(R6, R1)],
                body,
                vec![op::exit()],
            ])),
            Family::Xdp,
        )
    };
    let context = Place::Register(R6);
    let pass = vec![op::set(R0, xdp::PASS)];
    assert_eq!(
        judge(op::concat([
            with_packet(context, 20, vec![op::load(k::BPF_B, R0, R2, 19)]),
            pass.clone()
        ])),
        None
    );
    assert!(
        judge(op::concat([
            with_packet(context, 20, vec![op::store(k::BPF_B, R2, 19, SUM)]),
            pass.clone()
        ]))
        .is_some()
    );
    assert!(
        judge(op::concat([
            pass.clone(),
            with_packet(context, 20, vec![op::set(R0, xdp::DROP)])
        ]))
        .is_some()
    );
    assert!(
        judge(op::concat([
            vec![op::set(R2, 4), op::call_helper(k::BPF_FUNC_xdp_adjust_head)],
            pass
        ]))
        .is_some()
    );
}
