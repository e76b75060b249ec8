//! Inspects programs that are already loaded, and objects pinned in bpffs.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::fmt;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use itertools::Itertools;
use libbpf_rs::query::{LinkInfoIter, LinkTypeInfo, ProgInfoIter, ProgramInfo};
use libbpf_rs::{MapCore, MapHandle, ProgramType};
use libbpf_sys as k;

use super::kallsyms::Kallsyms;
use super::{check_errno, new_fd};
use crate::text::{field, until_nul};
use hookbench_record::model::SourceLine;
use hookbench_rewrite::btf::Btf;
use hookbench_rewrite::bytecode::{Insn, LineInfo};
use hookbench_rewrite::lines::source_line;

/// The kernel keeps this many characters of a program's or a map's name.
pub const NAME_LENGTH: usize = 15;

/// A name as the kernel stores it, whether libbpf or we loaded the object.
pub fn kernel_name(name: &str) -> String {
    let is_legal = |letter: char| letter.is_ascii_alphanumeric() || "_.".contains(letter);
    let letters = name.chars().take(NAME_LENGTH);
    letters.map(|c| if is_legal(c) { c } else { '_' }).collect()
}

pub struct LoadedProgram {
    pub id: u32,
    pub is_xdp: bool,
    /// Its function's name if it has BTF. Otherwise the kernel's, which may be truncated.
    pub name: String,
    pub maps: Vec<MapHandle>,
    pub btf: Option<Btf>,
    fd: OwnedFd,
}

impl fmt::Display for LoadedProgram {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} (id {})", self.name, self.id)
    }
}

impl LoadedProgram {
    pub fn with_id(id: u32) -> Result<Self> {
        // SAFETY: the call takes no pointers.
        let fd = new_fd("BPF_PROG_GET_FD_BY_ID", unsafe {
            k::bpf_prog_get_fd_by_id(id)
        })
        .map_err(|error| match super::errno(&error) {
            Some(libc::ENOENT) => anyhow!("no program has the id {id}"),
            Some(libc::EPERM) => anyhow!("reading a loaded program takes CAP_SYS_ADMIN: use sudo"),
            _ => error,
        })?;
        let counted: k::bpf_prog_info = info(&fd, Default::default())?;
        let mut map_ids = vec![0u32; counted.nr_map_ids as usize];
        let mut entry = k::bpf_func_info::default();
        let wanted = k::bpf_prog_info {
            nr_map_ids: counted.nr_map_ids,
            map_ids: map_ids.as_mut_ptr() as u64,
            nr_func_info: counted.nr_func_info.min(1),
            func_info_rec_size: size_of_val(&entry) as u32,
            func_info: &raw mut entry as u64,
            ..Default::default()
        };
        info(&fd, wanted)?;
        let btf = Btf::of_program(id).ok();
        let function = btf.as_ref().map(|btf| btf.name_of(entry.type_id.into()));
        let short = until_nul(bytemuck::cast_slice(&counted.name));
        let maps = map_ids.into_iter().map(MapHandle::from_map_id);
        Ok(Self {
            id,
            is_xdp: counted.type_ != k::BPF_PROG_TYPE_SCHED_CLS,
            name: function.filter(|name| !name.is_empty()).unwrap_or(short),
            maps: maps.collect::<Result<_, _>>()?,
            btf,
            fd,
        })
    }

    /// The program that is pinned at `path`, directly or through a link.
    pub fn pinned_at(path: &Path) -> Result<Self> {
        let id = pin_fdinfo(path, "prog_id")?;
        Self::with_id(id.context("that is neither a program nor a link")?)
    }

    /// The programs that replace its functions, by freplace.
    pub fn extensions(&self) -> Result<Vec<Self>> {
        let links = LinkInfoIter::default().filter(
            |link| matches!(&link.info, LinkTypeInfo::Tracing(to) if to.target_obj_id == self.id),
        );
        let ids: BTreeSet<u32> = links.map(|link| link.prog_id).collect();
        // A tracer of the kernel's own functions has the id of some BTF as its target.
        let is_one = |info: &ProgramInfo| info.ty == ProgramType::Ext && ids.contains(&info.id);
        let all = ProgInfoIter::default().filter(is_one);
        all.map(|info| Self::with_id(info.id)).collect()
    }

    /// Whether it calls this helper. False if the kernel hides its addresses.
    pub fn calls(&self, helper: &str) -> Result<bool> {
        offset_of_helper(helper)?.map_or(Ok(false), |offset| self.calls_at(offset))
    }

    /// The same for any tc program on this machine. One that is unloaded meanwhile doesn't count.
    pub fn any_at_tc_calls(helper: &str) -> Result<bool> {
        let Some(offset) = offset_of_helper(helper)? else {
            return Ok(false);
        };
        let all = ProgInfoIter::default().filter(|info| info.ty == ProgramType::SchedCls);
        let mut programs = all.filter_map(|info| Self::with_id(info.id).ok());
        Ok(programs.any(|program| program.calls_at(offset).unwrap_or(false)))
    }

    fn calls_at(&self, offset: i32) -> Result<bool> {
        let call = ((k::BPF_JMP | k::BPF_CALL) as u8, 0, offset);
        let is_call = |insn: &k::bpf_insn| (insn.code, insn.src_reg(), insn.imm) == call;
        Ok(self.translated()?.0.iter().any(is_call))
    }

    /// The xlated instructions, and their line info.
    fn translated(&self) -> Result<(Vec<k::bpf_insn>, Vec<k::bpf_line_info>)> {
        let counted = info(&self.fd, Default::default())?;
        let insn_count = counted.xlated_prog_len as usize / size_of::<k::bpf_insn>();
        let mut insns = vec![k::bpf_insn::default(); insn_count];
        let mut lines = vec![k::bpf_line_info::default(); counted.nr_line_info as usize];
        let wanted = k::bpf_prog_info {
            xlated_prog_len: counted.xlated_prog_len,
            xlated_prog_insns: insns.as_mut_ptr() as u64,
            nr_line_info: counted.nr_line_info,
            line_info_rec_size: size_of::<k::bpf_line_info>() as u32,
            line_info: lines.as_mut_ptr() as u64,
            ..Default::default()
        };
        info(&self.fd, wanted)?;
        Ok((insns, lines))
    }

    /// As the verifier has left them.
    pub fn insns(&self) -> Result<Vec<Insn>> {
        let insn = |insn: &k::bpf_insn| Insn {
            code: insn.code,
            regs: insn.src_reg() << 4 | insn.dst_reg(),
            off: insn.off,
            imm: insn.imm,
        };
        Ok(self.translated()?.0.iter().map(insn).collect())
    }

    /// Those that the verifier has left it.
    pub fn source_lines(&self) -> Result<BTreeSet<SourceLine>> {
        let line = |info: k::bpf_line_info| {
            let line = LineInfo {
                file: info.file_name_off,
                text: info.line_off,
                line_col: info.line_col,
            };
            source_line(line, self.btf.as_ref()?)
        };
        Ok(self.translated()?.1.into_iter().filter_map(line).collect())
    }

    /// The text of each source line in which it refers to this map.
    pub fn lines_using(&self, map: &MapHandle) -> Result<BTreeSet<String>> {
        let (insns, lines) = self.translated()?;
        // The kernel shows a map's id where the loader gave its descriptor.
        let wide_load = (k::BPF_LD | k::BPF_IMM | k::BPF_DW) as u8;
        let load = (wide_load, k::BPF_PSEUDO_MAP_FD as u8, map_id(map)? as i32);
        let is_use = |insn: &k::bpf_insn| (insn.code, insn.src_reg(), insn.imm) == load;
        let text_at = |at: usize| {
            let line = lines.iter().rfind(|line| line.insn_off as usize <= at)?;
            Some(self.btf.as_ref()?.string(line.line_off))
        };
        Ok(insns.iter().positions(is_use).filter_map(text_at).collect())
    }

    /// Whether it may have been loaded from a function of this name.
    pub fn is_named(&self, function: &str) -> bool {
        self.name == function || self.name == kernel_name(function)
    }
}

/// The verifier replaces a helper's number with its offset from `__bpf_call_base`.
fn offset_of_helper(helper: &str) -> Result<Option<i32>> {
    let symbols = Kallsyms::read()?;
    let address = |name| {
        Some(
            symbols
                .symbols()
                .find(|symbol| symbol.name == name)?
                .address,
        )
    };
    let both = address(helper).zip(address("__bpf_call_base"));
    Ok(both
        .map(|(helper, base)| helper.wrapping_sub(base) as i32)
        .filter(|&offset| offset != 0))
}

/// Every pointer in `wanted` must lead to a buffer of the length that it states.
fn info(fd: &OwnedFd, mut wanted: k::bpf_prog_info) -> Result<k::bpf_prog_info> {
    let mut size = size_of_val(&wanted) as u32;
    // SAFETY: `wanted` is writable for `size` bytes, and each caller keeps its buffers alive.
    check_errno("BPF_OBJ_GET_INFO_BY_FD", unsafe {
        k::bpf_prog_get_info_by_fd(fd.as_raw_fd(), &mut wanted, &mut size)
    })?;
    Ok(wanted)
}

/// A number from the fdinfo of a pinned object, such as `map_id`.
pub fn pin_fdinfo(path: &Path, name: &str) -> Result<Option<u32>> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path is a C string.
    let fd = new_fd("BPF_OBJ_GET", unsafe { k::bpf_obj_get(path.as_ptr()) })?;
    let about = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", fd.as_raw_fd()))?;
    Ok(field(&about, name).and_then(|number| number.parse().ok()))
}

pub fn map_id(map: &MapHandle) -> Result<u32> {
    Ok(map.info()?.info.id)
}

pub fn pin(object: impl AsFd, path: &Path) -> Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path is a C string.
    let returned = unsafe { k::bpf_obj_pin(object.as_fd().as_raw_fd(), path.as_ptr()) };
    check_errno("BPF_OBJ_PIN", returned).map(drop)
}
