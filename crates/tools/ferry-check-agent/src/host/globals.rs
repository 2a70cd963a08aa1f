//! `declare target` variables. The device moves the pages of its image that hold them into the arena, and from then
//! on they are like any other mapping.

use std::sync::Arc;

use ferry_check_wire::{Global, Lifetime, Names, Span};

use super::bits::Bits;
use super::blocks::{Block, Object, Owner, Shape};
use super::mappings::Mapping;
use super::state::{Host, Tools};
use super::watch::can_watch;
use crate::marks;
use crate::platform::memory;

/// Where programs and their heaps lie.
const ADDRESSES: std::ops::Range<usize> = 1 << 22..1 << 47;

impl Host {
    pub(super) fn declare(&mut self, tools: &mut Tools, device: usize, mut globals: Vec<Global>) {
        globals.retain(|global| can_watch(tools, global.host));
        globals.sort_by_key(|global| global.address);
        let on_device = |global: &Global| Span::new(global.address, global.host.len());
        for neighbours in globals.chunk_by(|a, b| on_device(a).whole_pages().end > b.address) {
            let pages = neighbours.iter().map(on_device).fold(on_device(&neighbours[0]), Span::hull).whole_pages();
            let Some(offset) = self.store.take(pages.len()) else { continue };
            self.arena().marks(Span::new(offset, pages.len())).fill(marks::SYNCED);
            let block = Block { pages, offset, shape: Shape::Image, is_on_host: false };
            for global in neighbours {
                let holder = global.site.expression.clone().map(|name| (name, global.host.begin));
                let names = Names {
                    site: global.site.clone(),
                    members: Vec::new(),
                    holder,
                    is_hull: false,
                    listed: global.host,
                };
                let mapping = Mapping::new(device, global.host, global.address, Lifetime::Global, names);
                let object = Object { span: on_device(global), owner: Owner::Mapping(Arc::clone(&mapping.names)) };
                self.memories[device].blocks.objects.insert(global.address, object);
                self.mappings.insert(Mapping { offset: block.in_arena(on_device(global)).begin, ..mapping });
            }
            self.memories[device].insert(block);
        }
    }

    /// Both sides have started with the same values, so the host has changed whatever differs now. Only addresses
    /// differ from the start.
    pub(super) fn compare_globals(&mut self, tools: &mut Tools, device: usize, hosts: &[usize]) {
        for &host in hosts {
            let Some(mapping) = self.mappings.remove(device, host) else { continue };
            let (arena, whole) = (self.arena(), mapping.host);
            tools.guards.through(whole, || {
                // SAFETY: the variable belongs to a loaded library.
                let copies = |span| [unsafe { memory::bytes(span) }, arena.data(mapping.in_arena(span))];
                let is_address =
                    |word: &[u8]| word.try_into().is_ok_and(|it| ADDRESSES.contains(&usize::from_ne_bytes(it)));
                for piece in whole.pieces().filter(|&piece| copies(piece)[0] != copies(piece)[1]) {
                    let holds_addresses =
                        |byte: usize| copies(Span::new(byte & !7, 8).clipped(whole)).into_iter().all(is_address);
                    mapping.outdate(arena, piece, Bits::all(piece));
                    let marks = arena.marks(mapping.in_arena(piece)).iter_mut().zip(piece.range());
                    marks.filter(|&(_, byte)| holds_addresses(byte)).for_each(|(mark, _)| *mark = marks::UNSURE);
                }
            });
            self.insert(tools, Mapping { is_watched: true, ..mapping });
        }
    }

    pub(super) fn undeclare(&mut self, tools: &mut Tools, device: usize, host: usize) {
        if let Some(mapping) = self.drop_mapping(tools, device, host) {
            self.memories[device].release(&mut self.store, mapping.address, None);
        }
    }
}
