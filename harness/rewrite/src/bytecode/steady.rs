//! Takes out of a program what would make two runs of it differ, or hide what it sends.

use libbpf_sys as k;

use super::code::Edit;
use super::op::{self, Op, R0, R1, R2, Reg};
use super::{Code, Refusal};

pub const CLOCKS: [u32; 5] = [
    k::BPF_FUNC_ktime_get_ns,
    k::BPF_FUNC_ktime_get_coarse_ns,
    k::BPF_FUNC_ktime_get_boot_ns,
    k::BPF_FUNC_ktime_get_tai_ns,
    k::BPF_FUNC_jiffies64,
];

/// As if the kernel ticked 1,024 times in 2^30 ns.
const NS_TO_JIFFIES_SHIFT: i32 = 20;
// What the other clocks are ahead of the monotonic one, in steps of 2^32 ns: a minute, and 54 years.
const TIME_SUSPENDED: i32 = 14;
const TIME_OF_BOOT: i32 = 400_000_000;

/// The offsets are in the one value of an array.
#[derive(Debug, Clone, Copy)]
pub struct StandIns<'a> {
    pub fd: i32,
    /// Of 64 bits, which every clock goes by.
    pub time_at: usize,
    /// Of 32 bits, which `bpf_get_prandom_u32` gives.
    pub random_at: usize,
    /// The devices that exist. A redirect to another goes to the first of them.
    pub targets: &'a [u32],
    /// Of 32 bits, which get the index that such a redirect asked for.
    pub absent_target_at: usize,
}

impl StandIns<'_> {
    pub fn apply(&self, code: &Code) -> Result<Code, Refusal> {
        let functions = code.functions.iter();
        let edited = functions.map(|function| function.edit(|_, op| Ok(self.edit(op))));
        Ok(Code {
            functions: edited.collect::<Result<_, _>>()?,
        })
    }

    fn edit(&self, op: &Op) -> Edit {
        let read = |size, at: usize| vec![self.pointer_to(at), op::load(size, R0, R0, 0)];
        let clock = |lead: i32| {
            let ahead = vec![op::set_wide(R1, lead, 0), op::alu(k::BPF_ADD, R0, R1)];
            Edit::Replace([read(k::BPF_DW, self.time_at), ahead].concat())
        };
        match op.helper() {
            Some(k::BPF_FUNC_ktime_get_ns | k::BPF_FUNC_ktime_get_coarse_ns) => clock(0),
            Some(k::BPF_FUNC_ktime_get_boot_ns) => clock(TIME_SUSPENDED),
            Some(k::BPF_FUNC_ktime_get_tai_ns) => clock(TIME_OF_BOOT),
            Some(k::BPF_FUNC_jiffies64) => {
                let scale = op::alu_imm(k::BPF_RSH, R0, NS_TO_JIFFIES_SHIFT);
                Edit::Replace([read(k::BPF_DW, self.time_at), vec![scale]].concat())
            }
            Some(k::BPF_FUNC_get_prandom_u32) => Edit::Replace(read(k::BPF_W, self.random_at)),
            Some(k::BPF_FUNC_redirect | k::BPF_FUNC_redirect_neigh | k::BPF_FUNC_redirect_peer) => {
                Edit::Before(self.retarget(R1, true))
            }
            Some(k::BPF_FUNC_clone_redirect) => Edit::Before(self.retarget(R2, true)),
            Some(k::BPF_FUNC_check_mtu) => Edit::Before(self.retarget(R2, false)),
            _ => Edit::Keep,
        }
    }

    /// No device anywhere has the index 0, so that redirect fails as it would.
    fn retarget(&self, ifindex: Reg, is_a_redirect: bool) -> Vec<Op> {
        let note = [
            self.pointer_to(self.absent_target_at),
            op::store(k::BPF_W, R0, 0, ifindex),
        ];
        let mut substitute = Vec::from_iter(note.into_iter().filter(|_| is_a_redirect));
        substitute.push(op::set32(ifindex, self.targets[0]));
        let kept = [&[0], self.targets].concat();
        let end = kept.len() + substitute.len();
        let tests = kept
            .iter()
            .map(|&index| op::jump_if(k::BPF_JEQ, ifindex, index as i32, end));
        tests.chain(substitute).collect()
    }

    fn pointer_to(&self, offset: usize) -> Op {
        op::map_value_pointer(R0, self.fd, offset as i32)
    }
}
