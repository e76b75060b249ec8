//! Resolves a kernel address to a function, or to a source line of a BPF program.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use libbpf_rs::btf::BtfKind;
use libbpf_rs::query::{self, ProgInfoIter, ProgInfoQueryOptions, ProgramInfo};

use crate::probe::counter::TRACEPOINT_PROGRAM;
use hookbench_net::program::ADDED_FUNCTION;
use hookbench_net::sys;
use hookbench_net::sys::kallsyms::{Kallsyms, Symbol};
use hookbench_record::{Code, Profile, Site, StackFrame};
use hookbench_rewrite::btf::Btf;
use hookbench_rewrite::bytecode::LineInfo;
use hookbench_rewrite::bytecode::marks::{InsnLabel, InsnOrigin};
use hookbench_rewrite::source_line;

const UNKNOWN: &str = "[unknown]";
/// An address that lies further past the last symbol is in code that has none.
const MAX_FUNCTION_BYTES: u64 = 64 << 10;
const PROGRAM_PREFIX: &str = "bpf_prog_";

pub struct KernelSymbols {
    /// By address.
    functions: Vec<(u64, String)>,
    /// The address ranges of JITed programs, by their start, each with its end.
    ranges: BTreeMap<u64, (u64, StackFrame)>,
    newest_program: u32,
    /// The helpers' names by id. They are read when a program first calls one.
    helpers: Option<BTreeMap<u32, String>>,
}

impl KernelSymbols {
    pub fn read() -> Result<Self> {
        let list = Kallsyms::read()?;
        let function = |symbol: Symbol| {
            // Programs come and go, so they are looked up separately.
            let is_program =
                symbol.module == Some("[bpf]") && symbol.name.starts_with(PROGRAM_PREFIX);
            let is_text = symbol.address != 0 && "tTwW".contains(symbol.kind);
            // Compilers name their copies of a function NAME.isra.0 and the like, and the padding
            // in front of it __pfx_NAME or __cfi_NAME.
            let name = symbol.name.split('.').next()?.trim_start_matches("__pfx_");
            let name = name.trim_start_matches("__cfi_");
            (is_text && !is_program).then(|| (symbol.address, name.to_string()))
        };
        let mut functions: Vec<_> = list.symbols().filter_map(function).collect();
        ensure!(
            !functions.is_empty(),
            "/proc/kallsyms hides its addresses: see kernel.kptr_restrict and CAP_SYSLOG"
        );
        functions.sort_by_key(|(address, _)| *address);
        // Of several names for one address, the kernel lists the plainest first.
        functions.dedup_by_key(|(address, _)| *address);
        Ok(Self {
            functions,
            ranges: BTreeMap::new(),
            newest_program: 0,
            helpers: None,
        })
    }

    pub fn has(&self, function: &str) -> bool {
        self.functions.iter().any(|(_, name)| name == function)
    }

    pub fn at(&self, address: u64) -> StackFrame {
        if let Some((_, (end, frame))) = self.ranges.range(..=address).next_back()
            && address < *end
        {
            return frame.clone();
        }
        let after = self.functions.partition_point(|(at, _)| *at <= address);
        let function = self.functions[..after].last();
        let function = function.filter(|(start, _)| address - start < MAX_FUNCTION_BYTES);
        StackFrame::Function(function.map_or(UNKNOWN, |(_, name)| name).into())
    }

    /// Adds the programs that have been loaded since the last call. Returns whether there are any.
    pub fn learn_new_programs(&mut self) -> bool {
        let known = self.newest_program;
        if !sys::bpf::has_program_after(known) {
            return false;
        }
        let options = ProgInfoQueryOptions::default()
            .include_func_info(true)
            .include_line_info(true)
            .include_jited_ksyms(true)
            .include_jited_func_lens(true)
            .include_jited_line_info(true);
        for program in ProgInfoIter::with_query_opts(options).filter(|of| of.id > known) {
            self.newest_program = program.id;
            self.learn(&program);
        }
        true
    }

    fn learn(&mut self, program: &ProgramInfo) {
        // Another hookbench may run on the same CPU, and its programs' lines are not ours to save.
        let is_ours = sys::bpf::was_loaded_here(program.id);
        let btf = (is_ours && program.btf_id != 0).then(|| Btf::of_program(program.id).ok());
        let is_rewritten = |btf: &Btf| btf.find(BtfKind::Func, ADDED_FUNCTION).is_some();
        let btf = btf.flatten().filter(is_rewritten);
        let starts = program.jited_ksyms.iter().map(|&start| start as u64);
        for (index, (start, &length)) in starts.zip(&program.jited_func_lens).enumerate() {
            let end = start + u64::from(length);
            // It may reuse the addresses of an unloaded program.
            self.ranges
                .retain(|&from, (to, _)| *to <= start || end <= from);
            let Some(btf) = &btf else {
                let name = if is_ours && program.name == TRACEPOINT_PROGRAM {
                    Profile::COUNTER.into()
                } else {
                    format!("{PROGRAM_PREFIX}{}", program.name.display())
                };
                self.ranges.insert(start, (end, StackFrame::Function(name)));
                continue;
            };
            let function = program.func_info.get(index);
            let function = function.map_or(String::new(), |of| btf.name_of(of.type_id.into()));
            let lines = program.jited_line_info.iter().zip(&program.line_info);
            let mut lines = lines.map(|(&at, line)| (at as u64, line)).peekable();
            while let Some((from, line)) = lines.next() {
                if (start..end).contains(&from) {
                    let next = lines.peek().map(|(next, _)| *next);
                    let to = next.filter(|next| (from..end).contains(next));
                    let site = self.site(&function, line, btf);
                    self.ranges
                        .insert(from, (to.unwrap_or(end), StackFrame::Program(site)));
                }
            }
        }
    }

    fn site(&mut self, function: &str, line: &query::LineInfo, btf: &Btf) -> Site {
        let mark = InsnLabel::from_column(line.line_col);
        let own = LineInfo {
            file: line.file_name_off,
            text: line.line_off,
            line_col: line.line_num << LineInfo::COLUMN_BITS,
        };
        let code = match mark.author {
            InsnOrigin::Program => source_line(own, btf).map_or(Code::NoLine, Code::Line),
            InsnOrigin::Rewrite => Code::Rewrite,
            InsnOrigin::Counter => Code::Counter,
        };
        Site {
            function: function.into(),
            code,
            helper: mark.helper.map(|id| self.helper_name(id)),
        }
    }

    fn helper_name(&mut self, id: u32) -> String {
        let helpers = self.helpers.get_or_insert_with(|| {
            let values = Btf::kernel().map(|btf| btf.enum_values("bpf_func_id"));
            let named = |(name, id): (String, i64)| (id as u32, name.replace("BPF_FUNC_", "bpf_"));
            values.unwrap_or_default().into_iter().map(named).collect()
        });
        let name = helpers.get(&id).cloned();
        name.unwrap_or_else(|| format!("helper {id}"))
    }
}
