//! Delivers the results of proposals and reads to their callers.
//! Waking a task from another thread costs a system call, so all the results for one thread are sent there together.

use std::sync::Arc;

use quorate_rt::{Runtime, ThreadSpawner};
use tokio::sync::oneshot;

use crate::Unavailable;

type Answer<T> = Result<T, Unavailable>;

/// The handle through which one waiting caller gets its result.
/// If it is dropped, the caller gets `Unavailable::Stopped`.
pub struct ReplySender<T> {
    answer: oneshot::Sender<Answer<T>>,
    thread_spawner: Option<ThreadSpawner>,
}

impl<T: Send + 'static> ReplySender<T> {
    pub fn new<R: Runtime>() -> (Self, oneshot::Receiver<Answer<T>>) {
        let (answer, answered) = oneshot::channel();
        (Self { answer, thread_spawner: R::thread_spawner() }, answered)
    }
}

pub fn answer_all<T: Send + 'static>(answers: impl IntoIterator<Item = (ReplySender<T>, Answer<T>)>) {
    let mut parcels = Vec::<(ThreadSpawner, Vec<_>)>::new();
    for (ReplySender { answer: to, thread_spawner }, answer) in answers {
        let Some(thread_spawner) = thread_spawner else {
            to.send(answer).ok();
            continue;
        };
        match parcels.iter_mut().find(|(known, _)| Arc::ptr_eq(known, &thread_spawner)) {
            Some((_, parcel)) => parcel.push((to, answer)),
            None => parcels.push((thread_spawner, vec![(to, answer)])),
        }
    }
    for (thread_spawner, parcel) in parcels {
        thread_spawner(Box::new(|| parcel.into_iter().for_each(|(to, answer)| drop(to.send(answer)))));
    }
}

pub fn time_out<T: Send + 'static>(reply_senders: Vec<ReplySender<T>>) {
    answer_all(reply_senders.into_iter().map(|reply_sender| (reply_sender, Err(Unavailable::Timeout))));
}
