//! The offload entries, the embedded images, the binary descriptor, and the constructor that registers them.
//!
//! The entries form a table of this module's own, not a linker section. So any number of lowered modules, and objects
//! from any clang, can be linked into one program.

use std::mem::offset_of;

use ferry_abi::layout::{BinaryDescriptor, ClassicEntry, DeviceImage, VersionedEntry};

use super::ir::{self, Address, Body, Field, Record, record};
use super::{Entry, Module, Symbol, check_name};
use crate::Abi;
use crate::construct::Variable;
use crate::error::{Result, refuse};

/// The first priority that programs may use. Their own constructors come later, and may offload.
const CONSTRUCTOR_PRIORITY: u32 = 101;

impl Module<'_> {
    pub(super) fn global(&mut self, Variable { name, ty }: &Variable) -> Result<()> {
        let size = ty.size()?.cast_unsigned();
        if size == 0 {
            refuse!("it has no bytes");
        }
        self.claim(name, Symbol::Global)?;
        self.need_images()?;
        self.constants += &format!("@{name} = external global [{size} x i8]\n");
        self.entries.push(Entry { address: Address(format!("@{name}")), name: name.clone(), size });
        Ok(())
    }

    /// The address by which launches name a kernel.
    pub(super) fn kernel(&mut self, kernel: &str) -> Result<Address> {
        check_name(kernel)?;
        self.need_images()?;
        if let Some(id) = self.kernels.get(kernel) {
            return Ok(id.clone());
        }
        let (name, note) = match self.abi {
            Abi::Classic => (format!("{kernel}_"), "; the classic ABI adds an underscore to a kernel's name"),
            Abi::Current => (kernel.to_owned(), ""),
        };
        for (image, number) in self.program.images.iter().zip(1..) {
            if image.functions.as_ref().is_some_and(|functions| !functions.contains(&name)) {
                refuse!("image {number} ({}) exports no kernel `{name}`{note}", image.format);
            }
        }
        let id = self.constant("region", "i8 0".into());
        self.kernels.insert(kernel.into(), id.clone());
        self.entries.push(Entry { address: id.clone(), name, size: 0 });
        Ok(id)
    }

    fn need_images(&self) -> Result<()> {
        if self.program.images.is_empty() {
            refuse!("there is no device image to find it in; add one to the program's `images`");
        }
        Ok(())
    }

    pub(super) fn register(&mut self) {
        if self.program.images.is_empty() {
            return;
        }
        let descriptor = [self.descriptor().typed()];
        let (mut register, mut unregister) = (Body::default(), Body::default());
        register.statement(self.call("void", "__tgt_register_lib", &descriptor));
        register.effect(self.call("i32", "atexit", &["ptr @.unregister".into()]));
        unregister.statement(self.call("void", "__tgt_unregister_lib", &descriptor));
        for (name, mut body) in [("register", register), ("unregister", unregister)] {
            body.statement("ret void");
            self.functions += &body.finish(&format!("internal void @.{name}()"));
        }
        let ty = "{ i32, ptr, ptr }";
        let constructor = format!("{ty} {{ i32 {CONSTRUCTOR_PRIORITY}, ptr @.register, ptr null }}");
        self.constants += &format!("@llvm.global_ctors = appending global [1 x {ty}] [{constructor}]\n");
    }

    fn descriptor(&mut self) -> Address {
        let entries: Vec<_> = std::mem::take(&mut self.entries).iter().map(|entry| self.entry(entry)).collect();
        let entry_size = if self.abi == Abi::Classic { size_of::<ClassicEntry>() } else { size_of::<VersionedEntry>() };
        let table = self.table("entries", &entries);
        let table_end = after(&table, entries.len() * entry_size);
        let mut images = Vec::new();
        for image in &self.program.images {
            let begin = self.constant("image", ir::bytes(&image.bytes));
            images.push(record::<DeviceImage>(&[
                Field::Pointer { offset: offset_of!(DeviceImage, begin), value: &begin },
                Field::Pointer { offset: offset_of!(DeviceImage, end), value: &after(&begin, image.bytes.len()) },
                Field::Pointer { offset: offset_of!(DeviceImage, entries_begin), value: &table },
                Field::Pointer { offset: offset_of!(DeviceImage, entries_end), value: &table_end },
            ]));
        }
        // The zeros after the count make it the 64-bit field of the classic ABI too.
        let descriptor = record::<BinaryDescriptor>(&[
            Field::Int { offset: offset_of!(BinaryDescriptor, image_count), bytes: 4, value: images.len() as u64 },
            Field::Pointer { offset: offset_of!(BinaryDescriptor, images), value: &self.table("images", &images) },
            Field::Pointer { offset: offset_of!(BinaryDescriptor, entries_begin), value: &table },
            Field::Pointer { offset: offset_of!(BinaryDescriptor, entries_end), value: &table_end },
        ]);
        self.constant("descriptor", descriptor.to_string())
    }

    fn entry(&mut self, Entry { address, name, size }: &Entry) -> Record {
        let name = &self.text(name);
        match self.abi {
            Abi::Classic => record::<ClassicEntry>(&[
                Field::Pointer { offset: offset_of!(ClassicEntry, address), value: address },
                Field::Pointer { offset: offset_of!(ClassicEntry, name), value: name },
                Field::Int { offset: offset_of!(ClassicEntry, size), bytes: 8, value: *size },
            ]),
            Abi::Current => record::<VersionedEntry>(&[
                Field::Int {
                    offset: offset_of!(VersionedEntry, version),
                    bytes: 2,
                    value: VersionedEntry::VERSION.into(),
                },
                Field::Int {
                    offset: offset_of!(VersionedEntry, kind),
                    bytes: 2,
                    value: VersionedEntry::KIND_OPENMP.into(),
                },
                Field::Pointer { offset: offset_of!(VersionedEntry, address), value: address },
                Field::Pointer { offset: offset_of!(VersionedEntry, name), value: name },
                Field::Int { offset: offset_of!(VersionedEntry, size), bytes: 8, value: *size },
            ]),
        }
    }

    fn table(&mut self, role: &str, records: &[Record]) -> Address {
        let elements: Vec<_> = records.iter().map(|record| format!("\n  {record}")).collect();
        self.array(role, records.first().map_or("i8", |record| &record.ty), &elements)
    }
}

fn after(constant: &Address, bytes: usize) -> Address {
    Address(format!("getelementptr (i8, ptr {constant}, i64 {bytes})"))
}
