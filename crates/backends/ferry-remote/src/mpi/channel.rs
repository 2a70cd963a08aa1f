//! A channel as the messages of one tag between two ranks.
//!
//! A short frame is one message, received into a buffer that waits for it. A long one is an empty message, and then its
//! length and its bytes as bulk data.

use std::time::Duration;

use ferry_device::Result;
use ferry_mpi::Address;

use super::world::{Wait, World};
use crate::backoff::Backoff;
use crate::channel::Channel;
use crate::wire::{MAX_FRAME, PIECE, Route, malformed};

pub const CONTROL: u32 = 0;
/// The tags from here on are for copies between servers. MPI promises none above 32767.
const PEER_TAGS: u32 = 1 << 14;
const SHORT: usize = 64 << 10;
/// About what a piece takes on a slow network.
const BULK_POLLING: Duration = Duration::from_millis(40);

pub struct MpiChannel {
    world: &'static World,
    other: Address,
    backoff: Backoff,
}

impl MpiChannel {
    pub fn new(world: &'static World, other: Route) -> Result<Self> {
        Self::with_tags_from(0, world, other)
    }

    fn with_tags_from(first: u32, world: &'static World, Route { rank, channel }: Route) -> Result<Self> {
        if rank >= world.size || channel >= PEER_TAGS {
            return Err(malformed("there is no such rank or channel"));
        }
        let other = Address { rank: rank as i32, tag: (first + channel) as i32 };
        Ok(Self { world, other, backoff: Backoff::default() })
    }
}

impl Channel for MpiChannel {
    fn send(&mut self, frame: &[u8]) -> Result<()> {
        let wait = Wait { backoff: &mut self.backoff, busy: Duration::ZERO };
        if frame.len() <= SHORT {
            return self.world.send(frame, self.other, wait);
        }
        self.world.send(&[], self.other, wait)?;
        self.send_bulk(&(frame.len() as u32).to_le_bytes())?;
        self.send_bulk(frame)
    }

    fn receive(&mut self, frame: &mut Vec<u8>) -> Result<()> {
        frame.clear();
        frame.reserve(SHORT);
        let room = std::ptr::slice_from_raw_parts_mut(frame.as_mut_ptr(), SHORT);
        let wait = Wait { backoff: &mut self.backoff, busy: Duration::ZERO };
        // SAFETY: the vector has that room, and gets the length of what was written there.
        unsafe { self.world.receive(room, self.other, wait).map(|len| frame.set_len(len)) }?;
        if !frame.is_empty() {
            return Ok(());
        }
        let mut len = [0; 4];
        self.receive_bulk(&mut len)?;
        match u32::from_le_bytes(len) as usize {
            len @ ..=MAX_FRAME => frame.resize(len, 0),
            _ => return Err(malformed("it is too long")),
        }
        self.receive_bulk(frame)
    }

    fn send_bulk(&mut self, bytes: &[u8]) -> Result<()> {
        bytes.chunks(PIECE).try_for_each(|piece| {
            self.world.send(piece, self.other, Wait { backoff: &mut self.backoff, busy: BULK_POLLING })
        })
    }

    fn receive_bulk(&mut self, bytes: &mut [u8]) -> Result<()> {
        bytes.chunks_mut(PIECE).try_for_each(|piece| {
            let wait = Wait { backoff: &mut self.backoff, busy: BULK_POLLING };
            // SAFETY: the piece is borrowed, and short.
            let len = unsafe { self.world.receive(piece, self.other, wait) }?;
            if len == piece.len() { Ok(()) } else { Err(malformed("bulk data ends early")) }
        })
    }

    fn route(&self) -> Option<Route> {
        Some(Route { rank: self.other.rank as u32, channel: self.other.tag as u32 })
    }

    fn to_peer(&self, peer: Route) -> Result<Box<dyn Channel>> {
        Ok(Box::new(Self::with_tags_from(PEER_TAGS, self.world, peer)?))
    }
}
