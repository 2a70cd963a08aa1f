//! A device whose every call is a request.

use std::any::Any;
use std::sync::Arc;

use ferry_device::{Device, DeviceAddr, DeviceInfo, Module, Queue, Result, Setup};
use ferry_model::Image;

use super::connection::Connection;
use super::module::RemoteModule;
use super::notes;
use super::queue::RemoteQueue;
use super::request::{Request, call};
use crate::channel::Link;
use crate::wire::{Answer, Bytes, Route, Step, malformed};

/// Who says how well an image suits a device.
pub enum Fit {
    /// A device of the same kind in this process, so that the server need not be started for it.
    Like(Arc<dyn Device>),
    Ask,
}

pub struct RemoteDevice {
    info: DeviceInfo,
    details: Vec<(&'static str, String)>,
    fit: Fit,
    is_quick: bool,
    connection: Arc<Connection>,
}

impl RemoteDevice {
    /// `info` and `details` are those of the device that is served.
    pub(crate) fn new(link: Box<dyn Link>, info: DeviceInfo, details: Vec<(&'static str, String)>, fit: Fit) -> Self {
        let info =
            DeviceInfo { synchronous: false, reaches_host: false, zero_copy: false, watches_mappings: false, ..info };
        Self { info, details, fit, is_quick: link.is_quick(), connection: Arc::new(Connection::new(link)) }
    }

    /// Gives `note` to the server's [`NoteHandler`](crate::NoteHandler), and returns its answer.
    pub fn ask(&self, note: &[u8]) -> Result<Vec<u8>> {
        match call(&self.connection, &Step::Note(Bytes(note)), &[])? {
            Answer::Note(answer) => Ok(answer),
            _ => Err(malformed("the answer is not a note")),
        }
    }

    /// Like [`ask`](Self::ask) without an answer. The note travels ahead of this thread's next work for the device.
    pub fn tell(&self, note: &[u8]) {
        notes::hold(&self.connection, note);
    }

    /// Has one server send to the other, if they can reach each other.
    fn relay(&self, to: DeviceAddr, source: &Self, from: DeviceAddr, len: usize) -> Result<bool> {
        let [sender, receiver] = Connection::borrow_both([&source.connection, &self.connection])?;
        let (Some(origin), Some(peer)) = (sender.route(), receiver.route()) else {
            source.connection.give_back(sender);
            self.connection.give_back(receiver);
            return Ok(false);
        };
        let [mut sending, mut receiving] = [source, self].map(|device| Request::new(Arc::clone(&device.connection)));
        receiving.push(&Step::ReceiveFrom { peer: Route { rank: origin.rank, ..peer }, to: to.0, len });
        sending.push(&Step::SendTo { peer, from: from.0, len });
        if let Err(error) = receiving.send_on(receiver) {
            source.connection.give_back(sender);
            return Err(error);
        }
        // Without its bytes the receiver never answers, so its channel is lost too.
        sending.send_on(sender).inspect_err(|error| self.connection.give_up(error))?;
        sending.complete().and(receiving.complete()).map(|_| true)
    }
}

impl Device for RemoteDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn fit(&self, image: &Image<'_>) -> Result<u32> {
        match &self.fit {
            Fit::Like(local) => local.fit(image),
            Fit::Ask => {
                let answer = call(&self.connection, &Step::Fit { len: image.bytes.len() }, image.bytes)?;
                answer.number().map(|rank| rank as u32)
            }
        }
    }

    fn stage(&self, image: &Image<'_>, setup: Setup) -> Result<Arc<dyn Module>> {
        Ok(Arc::new(RemoteModule::new(Arc::clone(&self.connection), image, setup)))
    }

    fn allocate(&self, len: usize, align: usize) -> Result<DeviceAddr> {
        call(&self.connection, &Step::Allocate { len, align }, &[]).and_then(Answer::number).map(DeviceAddr)
    }

    unsafe fn release(&self, address: DeviceAddr, len: usize, align: usize) {
        // If the device has gone, the next request says so.
        let _ = call(&self.connection, &Step::Release { address: address.0, len, align }, &[]);
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(RemoteQueue::new(Request::new(Arc::clone(&self.connection)))))
    }

    fn connect(&self, source: &dyn Device) -> bool {
        (source as &dyn Any).downcast_ref().is_some_and(|source| std::ptr::eq(self, source))
    }

    unsafe fn fetch(&self, to: DeviceAddr, source: &dyn Device, from: DeviceAddr, len: usize) -> Result<bool> {
        (source as &dyn Any).downcast_ref().map_or(Ok(false), |source| self.relay(to, source, from, len))
    }

    fn waits_cheaply(&self) -> bool {
        self.is_quick
    }

    fn trim(&self) {
        if self.connection.is_used() {
            let _ = call(&self.connection, &Step::Trim, &[]);
        }
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        self.details.clone()
    }
}
