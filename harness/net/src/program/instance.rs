//! One program, rewritten for one hook, with its own maps.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use libbpf_rs::MapHandle;
use libbpf_rs::btf::BtfKind;
use libbpf_sys as k;

use super::config::{ConfigNotes, ProgramConfig};
use super::export::{RejectedAt, settle};
use super::fill;
use super::kfuncs::Kfuncs;
use super::linked::{ExistingMaps, LinkOptions, Linked, Map};
use super::undo_log::MapUndoLog;
use crate::sys::bpf::{self, LoadOptions, Program, Rejection};
use crate::testbed::Netns;
use hookbench_record::model::{Family, Form, HookDifference, Pull};
use hookbench_rewrite::Selection;
use hookbench_rewrite::btf::Btf;
use hookbench_rewrite::bytecode::adapter::{self, AddedOps};
use hookbench_rewrite::bytecode::frame::{EntryWrapper, Instrumentation, Returns};
use hookbench_rewrite::bytecode::pull::Segments;
use hookbench_rewrite::bytecode::usage::WHOLE_PACKET;
use hookbench_rewrite::bytecode::{Bytecode, Refusal, Shims, marks, op, passthrough, to_xdp};
use hookbench_rewrite::elf::TailCall;
use hookbench_rewrite::export::{self, ExportOptions, ExportedObject};

/// The BTF name of the subprograms that we add. It tells our programs from all others.
pub const ADDED_FUNCTION: &str = "hookbench";

pub struct Instance {
    pub linked: Linked,
    /// From rewriting a tc program for XDP.
    pub caveats: BTreeSet<&'static str>,
    /// From rewriting an XDP program for tc.
    pub differences: Vec<HookDifference>,
    pub config_notes: ConfigNotes,
    /// How it might drop or change a packet. `None` if it provably can't.
    pub harm: Option<&'static str>,
    returns: Returns,
    pub(super) margins: AddedOps,
    form: Form,
    entry: String,
    license: String,
    /// The entry function and its tail-call targets.
    pub(super) codes: BTreeMap<String, Bytecode>,
    /// Those that have been instrumented, as they were before.
    uninstrumented: BTreeMap<String, Bytecode>,
    tail_calls: Vec<TailCall>,
    pub(super) kfuncs: Kfuncs,
    btf: Btf,
    /// The BTF type for subprograms that have none.
    static_type: u32,
    /// False if the object has no BTF that the kernel accepts.
    keeps_own_btf: bool,
}

impl Instance {
    pub fn new(
        selection: &Selection,
        form: Form,
        config: &ProgramConfig,
        netns: &Netns,
    ) -> Result<Self> {
        Self::rewritten(selection, form, config, netns)?.with_tail_calls()
    }

    /// An exported object, unmodified, that reuses these maps without writing to them.
    pub fn using(
        existing: &ExistingMaps,
        export: &Selection,
        config: &ProgramConfig,
        netns: &Netns,
    ) -> Result<Self> {
        let share = |(name, map): (&String, _)| Ok((name.clone(), MapHandle::try_from(map)?));
        let existing = existing.iter().map(share).collect::<Result<_>>()?;
        Self::linked(export, Form::Tc(Pull::Needed), config, netns, existing)?.with_tail_calls()
    }

    /// Writes the configuration into those reused maps.
    pub fn configure_reused_maps(
        &self,
        export: &Selection,
        config: &ProgramConfig,
        existing: &ExistingMaps,
    ) -> Result<MapUndoLog> {
        let mut log = MapUndoLog::default();
        log.set_globals(&export.object, config, existing)?;
        fill::fill_existing(&self.linked.maps, config, existing, &mut log)?;
        Ok(log)
    }

    /// Whether it is an export that we made, which sees all that it asks for.
    pub fn is_an_export(&self) -> bool {
        self.returns == Returns::MarkedCodes
    }

    /// Whether it, or a program that it may tail-call, calls this helper.
    pub fn calls_helper(&self, id: u32) -> bool {
        self.codes.values().any(|code| code.calls_helper(id))
    }

    pub(super) fn uses(&self, map: &Map) -> bool {
        self.codes.values().any(|code| code.uses_map(map.fd))
    }

    /// The tail-call targets aren't loaded yet, so that the caller can instrument them.
    pub(super) fn rewritten(
        selection: &Selection,
        form: Form,
        config: &ProgramConfig,
        netns: &Netns,
    ) -> Result<Self> {
        if let (Family::Xdp, Form::Tc(pull)) = (selection.written_for, form) {
            return Self::exported(selection, pull, config, netns);
        }
        let form = match form {
            Form::Xdp if selection.takes_fragments() => Form::XdpFrags,
            form => form,
        };
        let mut instance = Self::linked(selection, form, config, netns, ExistingMaps::new())?;
        let mut codes = instance.codes.values();
        instance.harm =
            codes.find_map(|code| passthrough::possible_harm(code, selection.written_for));
        match (selection.written_for, form) {
            (Family::Tc, Form::Xdp | Form::XdpFrags) => instance.rewrite_for_xdp()?,
            (_, Form::Tc(Pull::Everything)) => instance.pull_first(),
            _ => {}
        }
        Ok(instance)
    }

    /// Links exactly the object that `export` would write on this kernel.
    fn exported(
        selection: &Selection,
        pull: Pull,
        config: &ProgramConfig,
        netns: &Netns,
    ) -> Result<Self> {
        let mut verified = None;
        let export = settle(selection, &ExportOptions::pulling(pull), |export| {
            let instance = Self::of_export(selection, export, pull, config, netns)?;
            for (name, code) in &instance.codes {
                instance.load_code(name, code)?;
            }
            verified = Some(instance);
            Ok(())
        });
        let export = export.map_err(|error| {
            let original_loads = || {
                let original = Self::new(selection, Form::Xdp, config, netns);
                original.is_ok_and(|of| of.load(Instrumentation::default()).is_ok())
            };
            match error.is::<Rejection>() && original_loads() {
                true => error.context(format!(
                    "{} loads at XDP, but hookbench's rewrite of it doesn't at tc",
                    selection.function
                )),
                false => error,
            }
        })?;
        verified.map_or_else(
            || Self::of_export(selection, &export, pull, config, netns),
            Ok,
        )
    }

    fn of_export(
        selection: &Selection,
        export: &ExportedObject,
        pull: Pull,
        config: &ProgramConfig,
        netns: &Netns,
    ) -> Result<Self> {
        export.require_stages(&selection.function, &config.tail_calls_of(selection)?)?;
        let exported = export.selection(selection)?;
        // The programs that the export left out are unreachable from the entry.
        let mut config = config.clone();
        config.tail_calls.retain(|call| {
            let mut left_out = export.left_out.iter();
            !left_out.any(|(name, _)| *name == call.function)
                || !selection.can_tail_call(&call.function)
        });
        Ok(Self {
            differences: export.survey.differences.keys().copied().collect(),
            harm: export.harm,
            returns: Returns::MarkedCodes,
            margins: export.margins,
            ..Self::linked(
                &exported,
                Form::Tc(pull),
                &config,
                netns,
                ExistingMaps::new(),
            )?
        })
    }

    /// Links the object and fills its new maps, without rewriting any code.
    fn linked(
        selection: &Selection,
        form: Form,
        config: &ProgramConfig,
        netns: &Netns,
        mut existing: ExistingMaps,
    ) -> Result<Self> {
        let mut object = selection.object.clone();
        export::describe_device(&mut object, config.device)?;
        let (object, entry) = (&object, &selection.function);
        let mut tail_calls = config.tail_calls_of(selection)?;
        for call in &tail_calls {
            ensure!(
                selection.can_tail_call(&call.function),
                "{} has no program {} for {entry} to tail-call",
                object.name,
                call.function
            );
        }
        let targets = tail_calls.iter().map(|call| call.function.as_str());
        let (globals, mut remarks) = config.globals_for(object)?;
        let large = config.large_maps.as_ref().zip(config.live.as_ref());
        if let Some((large, _)) = large {
            large.lend_to(&mut existing)?;
        }
        let options = LinkOptions {
            functions: targets.chain([entry.as_str()]).collect(),
            globals,
            map_sizes: &config.map_sizes,
            has_fixed_seeds: config.has_fixed_seeds,
            existing: Some(&existing),
            live: config.live.as_deref(),
        };
        let linked = Linked::new(object, &options)?;
        remarks.add(netns.enter(|| fill::fill_new(&linked.maps, config, &existing))?);
        if let Some((large, live)) = large {
            large.keep_from(&linked.maps, live)?;
        }

        let kfuncs = Kfuncs::of(object)?;
        let mut codes = BTreeMap::new();
        let mut pending = vec![entry.as_str()];
        while let Some(name) = pending.pop() {
            if codes.contains_key(name) {
                continue;
            }
            let mut code = linked.code(name)?;
            kfuncs.adopt(&mut code);
            // Only the arrays that this program can reach are filled.
            for call in &tail_calls {
                if code.uses_map(linked.map(&call.map)?.fd) {
                    pending.push(&call.function);
                }
            }
            codes.insert(name.to_string(), code);
        }
        tail_calls.retain(|call| codes.contains_key(&call.function));

        let own = linked.btf.as_ref().and_then(|bytes| Btf::parse(bytes).ok());
        let own = own.and_then(|btf| load_btf(btf, form.family()).ok());
        let keeps_own_btf = own.is_some();
        let (btf, static_type) = own.map_or_else(|| load_btf(Btf::empty()?, form.family()), Ok)?;
        Ok(Self {
            linked,
            caveats: BTreeSet::new(),
            differences: Vec::new(),
            config_notes: remarks,
            harm: None,
            returns: Returns::Codes(selection.written_for),
            margins: AddedOps::default(),
            form,
            entry: entry.clone(),
            license: object.license.clone(),
            codes,
            uninstrumented: BTreeMap::new(),
            tail_calls,
            kfuncs,
            btf,
            static_type,
            keeps_own_btf,
        })
    }

    /// The adapter's code in a program. Only the entry has any, so this is `None` for the others.
    pub(super) fn margins_of(&self, name: &str) -> Option<AddedOps> {
        (name == self.entry).then_some(self.margins)
    }

    pub(super) fn own_btf(&self) -> Option<&Btf> {
        self.keeps_own_btf.then_some(&self.btf)
    }

    /// [`Self::apply`] for a pass that adds an instrument.
    pub(super) fn instrument(
        &mut self,
        pass: impl FnMut(&Bytecode, Option<AddedOps>) -> Result<Bytecode, Refusal>,
    ) -> Result<()> {
        if self.uninstrumented.is_empty() {
            self.uninstrumented = self.codes.clone();
        }
        self.apply(pass)
    }

    /// Runs a bytecode pass over each program, with its [`Self::margins_of`].
    fn apply(
        &mut self,
        mut pass: impl FnMut(&Bytecode, Option<AddedOps>) -> Result<Bytecode, Refusal>,
    ) -> Result<()> {
        for (name, code) in std::mem::take(&mut self.codes) {
            let code = pass(&code, self.margins_of(&name));
            let code = code.map_err(|refusal| self.linked.explain(&refusal))?;
            self.codes.insert(name, code);
        }
        Ok(())
    }

    fn rewrite_for_xdp(&mut self) -> Result<()> {
        let (symbols, mut caveats) = (self.kfuncs.symbols(), BTreeSet::new());
        self.apply(|code, _| {
            let translation = to_xdp::translate(code, &symbols)?;
            caveats.extend(translation.caveats);
            Ok(translation.code)
        })?;
        self.caveats = caveats;
        Ok(())
    }

    fn pull_first(&mut self) {
        let pull = adapter::pull(WHOLE_PACKET, Segments::Together, &Shims::new());
        (self.margins.pull, self.margins.before) = (pull.len(), pull.len());
        let entry = self.codes.get_mut(&self.entry);
        let ops = &mut entry.expect("the entry is always linked").functions[0].ops;
        *ops = op::concat([pull, std::mem::take(ops)]);
    }

    /// Loads the tail-call targets into their program arrays. They get no [`EntryWrapper`], because the
    /// entry's maps the verdict, exactly once.
    pub(super) fn with_tail_calls(self) -> Result<Self> {
        for call in &self.tail_calls {
            let (map, index, function) = (&call.map, call.index, &call.function);
            let program = self.load_instrumented(function, &self.codes[function])?;
            bpf::update_fd(&self.linked.map(map)?.handle, &index.to_ne_bytes(), program)
                .with_context(|| format!("putting {function} in {map}[{index}]"))?;
        }
        Ok(self)
    }

    pub fn load(&self, variant: Instrumentation) -> Result<Program> {
        let frame = EntryWrapper {
            returns: self.returns,
            runs_at: self.form.family(),
            margins: self.margins,
            variant,
        };
        self.load_instrumented(&self.entry, &frame.around(self.codes[&self.entry].clone()))
    }

    /// If that fails, it finds out whether the program is the cause, or the code that we added.
    fn load_instrumented(&self, name: &str, code: &Bytecode) -> Result<Program> {
        let bare = self.uninstrumented.get(name).unwrap_or(&self.codes[name]);
        self.load_code(name, code).or_else(|error| {
            if code == bare {
                return Err(error);
            }
            self.load_code(name, bare)?;
            let (hook, why) = (self.form.family(), Rejection::in_brief(&error));
            bail!("hookbench's own code is the cause: {name} loads at {hook}, but not with our instruments in it ({why})")
        })
    }

    fn load_code(&self, name: &str, code: &Bytecode) -> Result<Program> {
        let encoded = code.with_far_jumps_bridged().encode();
        let mut encoded = encoded.map_err(|refusal| self.linked.explain(&refusal))?;
        let type_id = |own: Option<u32>| own.filter(|_| self.keeps_own_btf);
        let functions = encoded
            .functions
            .iter()
            .map(|(&at, &own)| k::bpf_func_info {
                insn_off: at as u32,
                type_id: type_id(own).unwrap_or(self.static_type),
            });
        if !self.keeps_own_btf {
            encoded.lines.clear();
        }
        let lines = marks::marked_lines(&encoded).into_iter();
        let lines = lines.map(|(at, line)| k::bpf_line_info {
            insn_off: at as u32,
            file_name_off: line.file,
            line_off: line.text,
            line_col: line.line_col,
        });
        let (program_type, attach_type, flags) = match self.form {
            Form::Xdp => (k::BPF_PROG_TYPE_XDP, k::BPF_XDP, 0),
            Form::XdpFrags => (k::BPF_PROG_TYPE_XDP, k::BPF_XDP, k::BPF_F_XDP_HAS_FRAGS),
            Form::Tc(_) => (k::BPF_PROG_TYPE_SCHED_CLS, 0, 0),
        };
        let load = LoadOptions {
            program_type,
            attach_type,
            flags,
            name,
            license: &self.license,
            insns: bytemuck::cast_slice(&encoded.insns),
            btf: self.btf.fd(),
            functions: &functions.collect_vec(),
            lines: &lines.collect_vec(),
            fd_array: &self.kfuncs.fd_array(),
        };
        Program::load(&load).map_err(|error| {
            let reason = format!("loading {name} at {}", self.form.family());
            // Names the source line at which the verifier gave up, if it did.
            let last_insn = error.downcast_ref().and_then(Rejection::last_insn);
            let Some((_, &line)) = last_insn.and_then(|at| encoded.lines.range(..=at).next_back())
            else {
                return error.context(reason);
            };
            let refusal = Refusal {
                reason,
                line: Some(line),
            };
            let message = self.linked.explain(&refusal).to_string();
            error.context(RejectedAt { line, message })
        })
    }
}

/// Loads `btf`, and returns it with a type for the subprograms that we add. At XDP, `__sk_buff` is
/// renamed `xdp_md`, because the verifier recognises a global function's context argument by name.
fn load_btf(mut btf: Btf, family: Family) -> Result<(Btf, u32)> {
    if family == Family::Xdp {
        btf.rename(BtfKind::Struct, "__sk_buff", "xdp_md")?;
    }
    let static_type = btf.add_static_function(ADDED_FUNCTION)?;
    btf.load()?;
    Ok((btf, static_type))
}
