//! Edits BTF through libbpf, since libbpf-rs can only read it.

use std::ffi::{CStr, CString};

use anyhow::{Context, Result};
use libbpf_rs::btf::types::Struct;
use libbpf_rs::btf::{BtfKind, TypeId};
use libbpf_sys as k;

use super::{Btf, position};
use hookbench_base::error::check_errno;

impl Btf {
    /// libbpf's own pointer to a type, which no Rust reference has made read-only.
    ///
    /// Write through it only straight after adding something to the BTF. That moves the types to
    /// libbpf's heap, and discards the cached bytes that `to_bytes` would otherwise return.
    fn type_mut(&mut self, id: TypeId) -> *mut k::btf_type {
        // SAFETY: the BTF is live, and libbpf checks the id.
        unsafe { k::btf__type_by_id(self.raw(), id.into()) }.cast_mut()
    }

    pub(crate) fn add_string(&mut self, text: &str) -> Result<u32> {
        // SAFETY: the BTF is live and ours to change; the text is a C string.
        let offset = unsafe { k::btf__add_str(self.raw(), CString::new(text)?.as_ptr()) };
        Ok(check_errno("btf__add_str", offset)? as u32)
    }

    pub fn rename(&mut self, kind: BtfKind, from: &str, to: &str) -> Result<()> {
        let name = self.add_string(to)?;
        while let Some(id) = self.find(kind, from) {
            // SAFETY: the id was just found, and adding a string made the types writable.
            unsafe { (*self.type_mut(id)).name_off = name };
        }
        Ok(())
    }

    /// Returns a negative id on failure, which fails whichever libbpf call it is passed to.
    pub(super) fn add_int(&mut self) -> i32 {
        // SAFETY: the BTF is live and ours to change; the name is a C string.
        unsafe { k::btf__add_int(self.raw(), c"int".as_ptr(), 4, k::BTF_INT_SIGNED as i32) }
    }

    /// Adds `int (*)[number]`, the type that `__uint(field, number)` declares.
    fn add_map_number(&mut self, int: i32, number: u32) -> i32 {
        // SAFETY: the BTF is live and ours to change, and libbpf checks the ids.
        unsafe { k::btf__add_ptr(self.raw(), k::btf__add_array(self.raw(), int, int, number)) }
    }

    /// Adds `static int name(void)`. The verifier doesn't check a static function against its type.
    pub fn add_static_function(&mut self, name: &str) -> Result<u32> {
        self.add_function(name, None)
    }

    /// With a `context`, adds a program's type: `int name(struct context *)`.
    pub(crate) fn add_function(&mut self, name: &str, context: Option<&CStr>) -> Result<u32> {
        let (btf, name, int) = (self.raw(), CString::new(name)?, self.add_int());
        let linkage = context.map_or(k::BTF_FUNC_STATIC, |_| k::BTF_FUNC_GLOBAL);
        // SAFETY: the BTF is live and ours to change; the names are C strings.
        let id = unsafe {
            let context = context.map(|name| k::btf__add_struct(btf, name.as_ptr(), 0));
            let pointer = context.map(|context| k::btf__add_ptr(btf, context));
            let prototype = k::btf__add_func_proto(btf, int);
            if let Some(pointer) = pointer {
                k::btf__add_func_param(btf, c"context".as_ptr(), pointer);
            }
            k::btf__add_func(btf, name.as_ptr(), linkage, prototype)
        };
        Ok(check_errno("btf__add_func", id)? as u32)
    }

    /// Changes a field of a map definition to `__uint(field, 0)`.
    pub(crate) fn zero_map_field(&mut self, map: &str, field: &str) -> Result<()> {
        let definition: Struct = self.resolve(BtfKind::Var, map).context("no such map")?;
        let index = position(&definition, field).context("no such field")?;
        let (definition, int) = (definition.type_id(), self.add_int());
        let zero = check_errno("btf__add_ptr", self.add_map_number(int, 0))?;
        // SAFETY: types were just added, and a struct's members follow it, `index` among them.
        unsafe {
            let members = self.type_mut(definition).add(1).cast::<k::btf_member>();
            (*members.add(index)).type_ = zero as u32;
        }
        Ok(())
    }

    /// Adds a struct with `__uint(field, number)` for each of `fields`.
    pub(crate) fn add_map_definition(&mut self, fields: &[(&CStr, u32)]) -> Result<i32> {
        let int = self.add_int();
        let member = |&(name, number)| (name, self.add_map_number(int, number), 8);
        let members = fields.iter().map(member).collect();
        self.add_struct(c"", members)
    }

    /// Adds a `const volatile` struct of bytes and byte arrays, given each field's size.
    pub(crate) fn add_constants(&mut self, name: &CStr, fields: &[(&CStr, u32)]) -> Result<i32> {
        let btf = self.raw();
        // SAFETY: the BTF is live and ours to change; the name is a C string.
        let byte = unsafe { k::btf__add_int(btf, c"unsigned char".as_ptr(), 1, 0) };
        // SAFETY: as above.
        let array = |size| unsafe { k::btf__add_array(btf, byte, byte, size) };
        let member = |&(name, size)| (name, if size == 1 { byte } else { array(size) }, size);
        let whole = self.add_struct(name, fields.iter().map(member).collect())?;
        // SAFETY: as above.
        let id = unsafe { k::btf__add_const(btf, k::btf__add_volatile(btf, whole)) };
        Ok(check_errno("btf__add_const", id)? as i32)
    }

    /// Adds a struct of this size, with only these members. Each is a type id and an offset in bytes.
    pub(super) fn add_opaque_struct(
        &mut self,
        name: &str,
        size: u32,
        members: &[(i32, u32)],
    ) -> Result<i32> {
        // SAFETY: the BTF is live and ours to change; the name is a C string.
        let id = unsafe { k::btf__add_struct(self.raw(), CString::new(name)?.as_ptr(), size) };
        for &(of, at) in members {
            // SAFETY: as above.
            let result = unsafe { k::btf__add_field(self.raw(), c"field".as_ptr(), of, 8 * at, 0) };
            check_errno("btf__add_field", result)?;
        }
        Ok(check_errno("btf__add_struct", id)? as i32)
    }

    /// Each member is a name, a type id and a size in bytes.
    fn add_struct(&mut self, name: &CStr, members: Vec<(&CStr, i32, u32)>) -> Result<i32> {
        let size = members.iter().map(|(.., size)| size).sum();
        // SAFETY: the BTF is live and ours to change; the name is a C string.
        let id = unsafe { k::btf__add_struct(self.raw(), name.as_ptr(), size) };
        let mut at = 0;
        for (name, of, size) in members {
            // SAFETY: as above.
            let result = unsafe { k::btf__add_field(self.raw(), name.as_ptr(), of, 8 * at, 0) };
            check_errno("btf__add_field", result)?;
            at += size;
        }
        Ok(check_errno("btf__add_struct", id)? as i32)
    }

    /// Adds a global variable of type `of` at the end of a section, given its offset and size.
    pub(crate) fn add_var(
        &mut self,
        section: &str,
        name: &str,
        of: i32,
        at: [u32; 2],
    ) -> Result<()> {
        let (btf, [offset, size]) = (self.raw(), at);
        let linkage = k::BTF_VAR_GLOBAL_ALLOCATED as i32;
        // SAFETY: the BTF is live and ours to change; the name is a C string.
        let variable = unsafe { k::btf__add_var(btf, CString::new(name)?.as_ptr(), linkage, of) };
        check_errno("btf__add_var", variable)?;
        if let Some(datasec) = self.find(BtfKind::DataSec, section) {
            return self.extend_datasec(datasec, [variable as u32, offset, size]);
        }
        // SAFETY: as above.
        let result = unsafe {
            k::btf__add_datasec(btf, CString::new(section)?.as_ptr(), 0);
            k::btf__add_datasec_var_info(btf, variable, offset, size)
        };
        check_errno("btf__add_datasec", result).map(drop)
    }

    /// libbpf can extend only the last type, so this splices a `btf_var_secinfo` into the bytes.
    fn extend_datasec(&mut self, id: TypeId, entry @ [_, offset, size]: [u32; 3]) -> Result<()> {
        const ENTRY_BYTES: u32 = size_of::<k::btf_var_secinfo>() as u32;
        let in_types = self.type_mut(id).addr() - self.type_mut(1.into()).addr();
        let mut bytes = self.to_bytes();
        let mut header: [u32; 6] = bytemuck::pod_read_unaligned(&bytes[..24]);
        let [_magic, hdr_len, type_off, type_len, str_off, _str_len] = &mut header;
        *type_len += ENTRY_BYTES;
        *str_off += ENTRY_BYTES;
        let at = (*hdr_len + *type_off) as usize + in_types;
        bytes[..24].copy_from_slice(bytemuck::bytes_of(&header));

        let datasec = &mut bytes[at..][..size_of::<k::btf_type>()];
        let [name, info, old_size]: [u32; 3] = bytemuck::pod_read_unaligned(datasec);
        // A compiler leaves the size at 0, for the loader to fill in.
        let grown = [name, info + 1, old_size.min(1) * (offset + size)];
        datasec.copy_from_slice(bytemuck::bytes_of(&grown));
        let end = at + datasec.len() + usize::from(info as u16) * ENTRY_BYTES as usize;
        bytes.splice(end..end, entry.into_iter().flat_map(u32::to_ne_bytes));
        *self = Self::parse(&bytes)?;
        Ok(())
    }
}
