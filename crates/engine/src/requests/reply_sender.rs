//! Whoever waits for a proposal or a read. Waking a task from another thread costs a system call, so all the answers
//! for one thread go there together.

use std::sync::Arc;

use quorate_rt::{Courier, Runtime};
use tokio::sync::oneshot;

use crate::Unavailable;

type Answer<T> = Result<T, Unavailable>;

/// One that is dropped tells its client that the member has stopped.
pub struct ReplySender<T> {
    answer: oneshot::Sender<Answer<T>>,
    courier: Option<Courier>,
}

impl<T: Send + 'static> ReplySender<T> {
    pub fn new<R: Runtime>() -> (Self, oneshot::Receiver<Answer<T>>) {
        let (answer, answered) = oneshot::channel();
        (Self { answer, courier: R::courier() }, answered)
    }
}

pub fn answer_all<T: Send + 'static>(answers: impl IntoIterator<Item = (ReplySender<T>, Answer<T>)>) {
    let mut parcels = Vec::<(Courier, Vec<_>)>::new();
    for (ReplySender { answer: to, courier }, answer) in answers {
        let Some(courier) = courier else {
            to.send(answer).ok();
            continue;
        };
        match parcels.iter_mut().find(|(known, _)| Arc::ptr_eq(known, &courier)) {
            Some((_, parcel)) => parcel.push((to, answer)),
            None => parcels.push((courier, vec![(to, answer)])),
        }
    }
    for (courier, parcel) in parcels {
        courier(Box::new(|| parcel.into_iter().for_each(|(to, answer)| drop(to.send(answer)))));
    }
}

pub fn time_out<T: Send + 'static>(reply_senders: Vec<ReplySender<T>>) {
    answer_all(reply_senders.into_iter().map(|reply_sender| (reply_sender, Err(Unavailable::Timeout))));
}
