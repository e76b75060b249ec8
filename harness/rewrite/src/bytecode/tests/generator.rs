//! Random programs that move the context pointer about. `hookbench-net` also runs them in the kernel.

use libbpf_sys as k;

use super::op::{self, FP, Op, R0, R1, R2, R3, R6, R9, Reg, guarded, xdp, xdp_md};
use super::{Bytecode, Function};

/// Everything that a program learns is mixed into this register.
pub const SUM: Reg = R9;

#[derive(Clone, Copy, PartialEq)]
pub enum Location {
    Register(Reg),
    Slot(i16),
}

pub struct Generator {
    rng: fastrand::Rng,
    functions: Vec<Function>,
}

fn fetch(context: Location, to: Reg) -> Op {
    match context {
        Location::Register(reg) => op::mov(to, reg),
        Location::Slot(slot) => op::load(k::BPF_DW, to, FP, slot),
    }
}

fn put(location: Location, from: Reg) -> Op {
    match location {
        Location::Register(reg) => op::mov(reg, from),
        Location::Slot(slot) => op::store(k::BPF_DW, FP, slot, from),
    }
}

fn mix(reg: Reg) -> Vec<Op> {
    vec![
        op::alu_imm(k::BPF_MUL, SUM, 31),
        op::alu(k::BPF_ADD, SUM, reg),
    ]
}

pub fn stack_pointer(reg: Reg, offset: i16) -> Vec<Op> {
    vec![
        op::mov(reg, FP),
        op::alu_imm(k::BPF_ADD, reg, offset.into()),
    ]
}

/// Runs `body` with r2 at the packet, if the packet has that many bytes.
pub fn with_packet(context: Location, bytes: i32, body: Vec<Op>) -> Vec<Op> {
    let check = vec![
        fetch(context, R1),
        op::load(k::BPF_W, R2, R1, xdp_md::DATA),
        op::load(k::BPF_W, R1, R1, xdp_md::DATA_END),
        op::mov(R3, R2),
        op::alu_imm(k::BPF_ADD, R3, bytes),
        op::jump_if_reg(k::BPF_JGT, R3, R1, 0),
    ];
    guarded(check, body)
}

impl Generator {
    pub fn program(seed: u64) -> Bytecode {
        let mut generator = Self {
            rng: fastrand::Rng::with_seed(seed),
            functions: Vec::new(),
        };
        generator.function(vec![op::set(SUM, 1)], R1, 0);
        Bytecode {
            functions: generator.functions,
        }
    }

    fn location(&mut self) -> Location {
        if self.rng.bool() {
            Location::Register(self.rng.usize(R6..SUM))
        } else {
            Location::Slot(-8 * self.rng.i16(1..5))
        }
    }

    /// `entry` leaves the context in `context_in`.
    fn function(&mut self, entry: Vec<Op>, context_in: Reg, depth: u32) -> usize {
        let index = self.functions.len();
        let context = self.location();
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
    fn ending(&mut self, context: Location) -> Vec<Op> {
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
    fn block(&mut self, home: Location, depth: u32, may_end: bool) -> Vec<Op> {
        let mut ops = Vec::new();
        let mut context = home;
        for _ in 0..self.rng.usize(1..6) {
            let step = self.step(&mut context, depth, may_end);
            op::append(&mut ops, step);
        }
        op::concat([ops, vec![fetch(context, R0), put(home, R0)]])
    }

    fn step(&mut self, context: &mut Location, depth: u32, may_end: bool) -> Vec<Op> {
        let at = self.rng.i16(14..70);
        let scratch = self.rng.usize(0..6);
        let from = *context;
        let unless_bit = vec![op::jump_if(k::BPF_JSET, SUM, 1 << self.rng.u32(..6), 0)];
        match self.rng.u8(..if depth < 3 { 10 } else { 6 }) {
            0 => {
                // Where the context was there is now another pointer, read at xdp_md's offsets.
                *context = self.location();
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
                let argument = self.rng.usize(2..6);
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
