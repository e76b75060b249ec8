//! Reads the variables of an object's BTF, and adds more with their types.

use std::ffi::{CStr, CString};
use std::mem::offset_of;
use std::ops::Range;

use anyhow::Result;
use libbpf_rs::btf::BtfKind;
use libbpf_rs::btf::types::DataSec;
use libbpf_sys as k;

use super::Btf;
use hookbench_base::error::check;

impl Btf {
    /// Each with its bytes. Only a loader fills those in.
    pub fn variables_in(&self, section: &str) -> Vec<(String, Range<usize>)> {
        let found = self
            .find(BtfKind::DataSec, section)
            .and_then(|id| self.get(id));
        let found = found.and_then(|found| DataSec::try_from(found).ok());
        let variables = found.iter().flat_map(|section| section.iter());
        let with_bytes = variables.map(|variable| {
            let start = variable.offset as usize;
            (self.name_of(variable.ty), start..start + variable.size)
        });
        with_bytes.collect()
    }

    /// Adds the struct that has `__uint(field, number)` for each of these.
    pub fn add_map_definition(&mut self, fields: &[(&CStr, u32)]) -> Result<u32> {
        let btf = self.raw();
        // SAFETY: the BTF is live and ours to change; the name is a C string.
        let int = unsafe { k::btf__add_int(btf, c"int".as_ptr(), 4, k::BTF_INT_SIGNED as i32) };
        let members = fields.iter().map(|&(name, number)| {
            // SAFETY: as above.
            let pointer = unsafe { k::btf__add_ptr(btf, k::btf__add_array(btf, int, int, number)) };
            (name, pointer, size_of::<u64>() as u32)
        });
        Ok(self.add_struct(c"", &members.collect::<Vec<_>>())? as u32)
    }

    /// Adds a `const volatile` struct whose fields have so many bytes each.
    pub fn add_constant_bytes(&mut self, name: &CStr, fields: &[(&CStr, u32)]) -> Result<u32> {
        let btf = self.raw();
        // SAFETY: the BTF is live and ours to change; the name is a C string.
        let byte = unsafe { k::btf__add_int(btf, c"unsigned char".as_ptr(), 1, 0) };
        let members = fields.iter().map(|&(name, bytes)| match bytes {
            1 => (name, byte, bytes),
            // SAFETY: as above.
            _ => (
                name,
                unsafe { k::btf__add_array(btf, byte, byte, bytes) },
                bytes,
            ),
        });
        let whole = self.add_struct(name, &members.collect::<Vec<_>>())?;
        // SAFETY: as above.
        let id = unsafe { k::btf__add_const(btf, k::btf__add_volatile(btf, whole)) };
        Ok(check("btf__add_const", id)? as u32)
    }

    /// Each member is a name, a type and its size.
    fn add_struct(&mut self, name: &CStr, members: &[(&CStr, i32, u32)]) -> Result<i32> {
        let size = members.iter().map(|(.., bytes)| bytes).sum();
        // SAFETY: the BTF is live and ours to change; the name is a C string.
        let id = unsafe { k::btf__add_struct(self.raw(), name.as_ptr(), size) };
        let mut at = 0;
        for (name, of, bytes) in members {
            // SAFETY: as above.
            check("btf__add_field", unsafe {
                k::btf__add_field(self.raw(), name.as_ptr(), *of, 8 * at, 0)
            })?;
            at += bytes;
        }
        Ok(check("btf__add_struct", id)? as i32)
    }

    /// Adds a global behind the others of its section.
    pub fn add_variable(
        &mut self,
        section: &str,
        name: &str,
        of: u32,
        offset: u32,
        size: u32,
    ) -> Result<()> {
        let (btf, name) = (self.raw(), CString::new(name)?);
        let linkage = k::BTF_VAR_GLOBAL_ALLOCATED as i32;
        // SAFETY: the BTF is live and ours to change; the name is a C string.
        let variable = check("btf__add_var", unsafe {
            k::btf__add_var(btf, name.as_ptr(), linkage, of as i32)
        })? as i32;
        let Some(known) = self.find(BtfKind::DataSec, section) else {
            let section = CString::new(section)?;
            // SAFETY: as above.
            return check("btf__add_datasec", unsafe {
                k::btf__add_datasec(btf, section.as_ptr(), 0);
                k::btf__add_datasec_var_info(btf, variable, offset, size)
            })
            .map(drop);
        };

        // libbpf extends only the last type, so the entry goes into the bytes.
        let (first, found) = (self.type_mut(1.into()), self.type_mut(known));
        let mut bytes = self.to_bytes();
        let word = |bytes: &[u8], at: usize| bytemuck::pod_read_unaligned::<u32>(&bytes[at..][..4]);
        let types_at = word(&bytes, offset_of!(k::btf_header, hdr_len))
            + word(&bytes, offset_of!(k::btf_header, type_off));
        let at = types_at as usize + (found.addr() - first.addr());
        let (count_at, size_at) = (at + offset_of!(k::btf_type, info), at + 8);
        let entry = [variable as u32, offset, size];
        let entry_bytes = size_of_val(&entry) as u32;
        let entries = usize::from(word(&bytes, count_at) as u16);
        // A compiler leaves the size at 0, for the loader to fill in.
        let section_size = word(&bytes, size_at).min(1) * (offset + size);
        let [type_len, str_off] = [
            offset_of!(k::btf_header, type_len),
            offset_of!(k::btf_header, str_off),
        ];
        for (at, value) in [
            (count_at, word(&bytes, count_at) + 1),
            (size_at, section_size),
            (type_len, word(&bytes, type_len) + entry_bytes),
            (str_off, word(&bytes, str_off) + entry_bytes),
        ] {
            bytes[at..][..4].copy_from_slice(&value.to_ne_bytes());
        }
        let end = at + size_of::<k::btf_type>() + entries * size_of_val(&entry);
        bytes.splice(end..end, bytemuck::bytes_of(&entry).iter().copied());
        *self = Self::parse(&bytes)?;
        Ok(())
    }
}
