//! Hands a token for SASL/OAUTHBEARER to a client of librdkafka.
//!
//! rdkafka 0.40 has no safe way. It asks for a token through a callback that its `AdminClient` never runs, so no
//! topic could be created. The producer runs it on the thread that reports deliveries, where a slow token service
//! would hold those up, and after a failure does not ask again for 10 s.

use std::{ffi::CString, ptr};

use rdkafka::{
    ClientContext, bindings, client::Client, error::RDKafkaErrorCode, types::RDKafkaRespErr,
};

/// Every later login of `client` uses `token`. Its connections stay open.
#[allow(unsafe_code)]
pub fn set_token(
    client: &Client<impl ClientContext>,
    token: &str,
    expires_at_unix_millis: i64,
) -> Result<(), RDKafkaErrorCode> {
    let token = CString::new(token).map_err(|_| RDKafkaErrorCode::InvalidArgument)?;
    // librdkafka's account of a failure is not read, since it may quote the token.
    let mut explanation = [0; 256];
    // SAFETY: the borrow keeps the handle alive, and librdkafka takes its own lock for this call. It copies both
    // strings, which end in NUL, reads no extension as their count is 0, and writes at most `explanation.len()` bytes.
    let outcome = unsafe {
        bindings::rd_kafka_oauthbearer_set_token(
            client.native_ptr(),
            token.as_ptr(),
            expires_at_unix_millis,
            c"outbox-relay".as_ptr(),
            ptr::null_mut(),
            0,
            explanation.as_mut_ptr(),
            explanation.len(),
        )
    };
    match outcome {
        RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR => Ok(()),
        error => Err(error.into()),
    }
}
