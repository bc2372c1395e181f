package dev.ptero

import kotlinx.coroutines.Dispatchers
import kotlinx.coroutines.channels.Channel
import kotlinx.coroutines.flow.Flow
import kotlinx.coroutines.flow.buffer
import kotlinx.coroutines.flow.channelFlow
import kotlinx.coroutines.launch

/** Stops one call of a model from any thread, even before the call has begun or while it reads its prompt. */
internal class Cancellation {
    private var isCancelled = false
    private var handle: Long? = null

    @Synchronized
    fun cancel() {
        isCancelled = true
        handle?.let { Native.call("cancel", "cancel" to it) }
    }

    fun <T> use(work: (Long) -> T): T {
        val flag = Native.call("new_cancel") as Long
        try {
            synchronized(this) {
                handle = flag
                if (isCancelled) cancel()
            }
            return work(flag)
        } finally {
            synchronized(this) { handle = null }
            Native.free(flag)
        }
    }
}

/** Collecting ends only when [generate] has, so the model is free again by then. A slow collector does not slow it. */
internal fun tokenFlow(generate: (Cancellation, TokenListener) -> Unit): Flow<Token> =
    channelFlow {
        val cancellation = Cancellation()
        try {
            launch(Dispatchers.IO) { generate(cancellation) { trySend(it).isSuccess } }.join()
        } finally {
            cancellation.cancel()
        }
    }.buffer(Channel.UNLIMITED)
