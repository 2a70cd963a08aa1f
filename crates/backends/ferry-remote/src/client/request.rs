//! One request: its steps as they are gathered, then its exchange with the server.

use std::sync::Arc;

use ferry_device::Result;
use ferry_model::{HostAddr, HostRange};

use super::connection::Connection;
use super::notes;
use crate::channel::Channel;
use crate::process::stdio;
use crate::wire::{self, Answer, FULL, RemoteError, Reply, Step, malformed};

/// Where the rows of a download that lies in the reply belong.
pub struct Destination {
    pub first: HostAddr,
    pub width: usize,
    pub count: usize,
    pub pitch: usize,
}

/// The buffers are reused, so in steady state nothing is allocated.
pub struct Request {
    pub connection: Arc<Connection>,
    steps: Vec<u8>,
    bulk_uploads: Vec<HostRange>,
    bulk_downloads: Vec<HostRange>,
    /// How many of `bulk_downloads` have come.
    arrived: usize,
    destinations: Vec<Destination>,
    download_bytes: usize,
    /// The marks that the server has not reached yet.
    marks: usize,
    /// Held from sending until the last reply.
    channel: Option<Box<dyn Channel>>,
    reply: Vec<u8>,
}

/// Makes a request of one step. `bulk` is for the steps that announce some.
pub fn call(connection: &Arc<Connection>, step: &Step<'_>, bulk: &[u8]) -> Result<Answer> {
    let mut request = Request::new(Arc::clone(connection));
    request.add_notes();
    // SAFETY: the bytes are borrowed until the request is complete.
    unsafe { request.push_with_bulk(step, HostRange::new(HostAddr::of(bulk), bulk.len())) };
    request.complete()
}

impl Request {
    #[inline]
    pub fn add_notes(&mut self) {
        notes::drain(Arc::as_ptr(&self.connection), |note| self.push(&Step::Note(crate::wire::Bytes(note))));
    }

    pub fn new(connection: Arc<Connection>) -> Self {
        Self {
            connection,
            steps: Vec::new(),
            bulk_uploads: Vec::new(),
            bulk_downloads: Vec::new(),
            arrived: 0,
            destinations: Vec::new(),
            download_bytes: 0,
            marks: 0,
            channel: None,
            reply: Vec::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    /// Whether no more steps can be added.
    pub fn is_closed(&self) -> bool {
        self.channel.is_some() || self.steps.len() >= FULL || self.download_bytes >= FULL
    }

    /// Whether the server will have something to say before the steps so far are done.
    pub fn expects_data(&self) -> bool {
        self.marks + self.destinations.len() + self.bulk_downloads.len() != 0
    }

    #[inline]
    pub fn push(&mut self, step: &Step<'_>) {
        self.marks += usize::from(matches!(step, Step::Mark));
        wire::append(&mut self.steps, step);
    }

    /// # Safety
    /// `from` must be readable until the request is complete.
    pub unsafe fn push_with_bulk(&mut self, step: &Step<'_>, from: HostRange) {
        self.push(step);
        self.bulk_uploads.push(from);
    }

    /// # Safety
    /// `to` must be writable until the request is complete.
    pub unsafe fn push_for_bulk(&mut self, step: &Step<'_>, to: HostRange) {
        self.push(step);
        self.bulk_downloads.push(to);
    }

    /// # Safety
    /// As for [`push_for_bulk`](Self::push_for_bulk).
    pub unsafe fn push_for_rows(&mut self, step: &Step<'_>, to: Destination) {
        self.push(step);
        self.download_bytes += to.width * to.count;
        self.destinations.push(to);
    }

    #[inline]
    pub fn send_on(&mut self, channel: Box<dyn Channel>) -> Result<()> {
        // What the program has printed so far comes before what a kernel prints, and survives its fault.
        stdio::flush();
        let channel = self.channel.insert(channel);
        let sent = channel.send(&self.steps).and_then(|()| {
            self.bulk_uploads.iter().try_for_each(|from| {
                // SAFETY: promised when the step was pushed.
                channel.send_bulk(unsafe { std::slice::from_raw_parts(from.begin.as_ptr(), from.len()) })
            })
        });
        self.give_up_on_error(sent)
    }

    #[inline]
    fn send(&mut self) -> Result<()> {
        if self.channel.is_some() {
            return Ok(());
        }
        let channel = self.connection.borrow().inspect_err(|_| self.clear())?;
        self.send_on(channel)
    }

    /// Waits until the server has passed every mark. The request may still be running then.
    pub fn reach_marks(&mut self) -> Result<()> {
        while self.marks != 0 {
            self.send()?;
            self.advance()?;
        }
        Ok(())
    }

    /// Waits for all steps, and leaves the request empty.
    #[inline]
    pub fn complete(&mut self) -> Result<Answer> {
        if self.is_empty() {
            return Ok(Answer::Nothing);
        }
        self.send()?;
        loop {
            if let Some(answer) = self.advance()? {
                return Ok(answer);
            }
        }
    }

    /// Takes one reply, which has an answer if it is the last.
    #[inline]
    fn advance(&mut self) -> Result<Option<Answer>> {
        let taken = self.take_reply();
        let Some(result) = self.give_up_on_error(taken)? else { return Ok(None) };
        self.channel.take().into_iter().for_each(|channel| self.connection.give_back(channel));
        self.clear();
        result.map(Some).map_err(|error| error.naming(self.connection.link.name()))
    }

    fn take_reply(&mut self) -> Result<Option<Result<Answer, RemoteError>>> {
        let channel = self.channel.as_mut().expect("the request has been sent");
        channel.receive(&mut self.reply)?;
        match wire::only(&self.reply)? {
            Reply::Reached => self.marks = self.marks.checked_sub(1).ok_or_else(|| malformed("no mark was set"))?,
            Reply::Bulk => {
                let to = self.bulk_downloads.get(self.arrived).ok_or_else(|| malformed("no download is left"))?;
                self.arrived += 1;
                // SAFETY: promised when the step was pushed.
                channel.receive_bulk(unsafe { std::slice::from_raw_parts_mut(to.begin.as_ptr(), to.len()) })?;
            }
            Reply::Done { output, downloaded, result } => {
                stdio::print(output.0);
                if result.is_ok() {
                    self.scatter(downloaded.0)?;
                }
                return Ok(Some(result));
            }
        }
        Ok(None)
    }

    fn scatter(&self, mut bytes: &[u8]) -> Result<()> {
        if (bytes.len(), self.arrived) != (self.download_bytes, self.bulk_downloads.len()) {
            return Err(malformed("the downloads are not those that were asked for"));
        }
        for to in &self.destinations {
            for number in 0..to.count {
                let row;
                (row, bytes) = bytes.split_at(to.width);
                // SAFETY: promised when the step was pushed.
                unsafe { (to.first + number * to.pitch).as_ptr::<u8>().copy_from(row.as_ptr(), row.len()) };
            }
        }
        Ok(())
    }

    /// A failure of the channel itself, as opposed to an error of the device, is final.
    #[inline]
    fn give_up_on_error<T>(&mut self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| {
            self.connection.give_up(error);
            self.channel = None;
            self.clear();
        })
    }

    fn clear(&mut self) {
        self.steps.clear();
        self.bulk_uploads.clear();
        self.bulk_downloads.clear();
        self.destinations.clear();
        (self.arrived, self.download_bytes, self.marks) = (0, 0, 0);
    }
}
