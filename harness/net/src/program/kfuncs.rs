//! Finds an object's kfuncs in the kernel, so that calls can be named and loaded.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::Result;
use libbpf_rs::btf::BtfKind;

use crate::sys::bpf;
use hookbench_rewrite::btf::Btf;
use hookbench_rewrite::bytecode::{Code, KfuncId};
use hookbench_rewrite::unlinked::without_flavour;
use hookbench_rewrite::{Object, elf};

#[derive(Default)]
pub struct Kfuncs {
    pub ids: BTreeMap<String, KfuncId>,
    /// The modules that hold some of them. The first has slot 1.
    modules: Vec<(String, OwnedFd)>,
}

impl Kfuncs {
    pub fn of(object: &Object) -> Result<Self> {
        let names = elf::undefined_symbols(&object.bytes)?;
        let mut found = Self::default();
        if !names.is_empty() {
            let kernel = Btf::kernel()?;
            for name in names {
                let name = without_flavour(&name);
                if let Some(id) = found.locate(&kernel, name)? {
                    found.ids.insert(name.into(), id);
                }
            }
        }
        Ok(found)
    }

    fn locate(&mut self, kernel: &Btf, name: &str) -> Result<Option<KfuncId>> {
        if let Some(id) = kernel.find(BtfKind::Func, name) {
            return Ok(Some((0, u32::from(id) as i32)));
        }
        for entry in std::fs::read_dir("/sys/kernel/btf")? {
            let module = entry?.file_name().to_string_lossy().into_owned();
            let id = (module != "vmlinux").then(|| kernel.module_function(&module, name));
            let Some(id) = id.flatten() else { continue };
            let known = self.modules.iter().position(|(known, _)| *known == module);
            let index = known.unwrap_or(self.modules.len());
            if known.is_none() {
                self.modules
                    .push((module.clone(), bpf::module_btf(&module)?));
            }
            return Ok(Some((index as i16 + 1, id as i32)));
        }
        Ok(None)
    }

    /// libbpf keeps its own array of module descriptors private, so calls are pointed at ours.
    pub fn adopt(&self, code: &mut Code) {
        let ops = code
            .functions
            .iter_mut()
            .flat_map(|function| &mut function.ops);
        for op in ops.filter(|op| op.is_kfunc_call() && op.off != 0) {
            let mut in_modules = self.ids.values().filter(|(slot, _)| *slot != 0);
            op.off = in_modules
                .find(|(_, id)| *id == op.imm)
                .map_or(op.off, |(slot, _)| *slot);
        }
    }

    pub fn fd_array(&self) -> Vec<i32> {
        let fds = self.modules.iter().map(|(_, fd)| fd.as_raw_fd());
        if self.modules.is_empty() {
            Vec::new()
        } else {
            [0].into_iter().chain(fds).collect()
        }
    }
}
