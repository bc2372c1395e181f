package dev.ptero

import java.io.File
import java.net.InetAddress
import java.net.ServerSocket
import java.net.Socket
import java.net.URLDecoder
import java.security.MessageDigest
import java.util.concurrent.ConcurrentHashMap
import java.util.concurrent.CopyOnWriteArrayList
import kotlin.concurrent.thread

/** Serves a catalog and its files on the loopback address, with the faults that a test asks for. */
class CatalogServer : AutoCloseable {
    private val listener = ServerSocket(0, 0, InetAddress.getLoopbackAddress())
    val url = "http://127.0.0.1:${listener.localPort}/models/m.catalog.json"
    val files = ConcurrentHashMap<String, ByteArray>()

    /** The name and the offset of each request for a model's file. */
    val requests = CopyOnWriteArrayList<Pair<String, Int>>()

    /** The connection is cut after so many bytes of a model's file. */
    @Volatile var cutAfter = Int.MAX_VALUE

    @Volatile var ignoresRanges = false

    private val serving =
        thread(isDaemon = true) {
            while (!listener.isClosed) runCatching { listener.accept().use(::answer) }
        }

    /** Publishes a file for SM8650 and a twin, or either alone. */
    fun publish(
        npu: ByteArray?,
        twin: ByteArray?,
        twinName: String = TWIN,
    ) {
        val entry = { name: String, bytes: ByteArray, chips: String ->
            files[name] = bytes
            val hash = MessageDigest.getInstance("SHA-256").apply { update(bytes) }.hex()
            """{"name": "$name", "bytes": ${bytes.size}, "sha256": "$hash", "chips": [$chips]}"""
        }
        val entries = listOfNotNull(npu?.let { entry(NPU, it, "\"SM8650\"") }, twin?.let { entry(twinName, it, "") })
        files[CATALOG] = """{"format_version": 1, "files": [${entries.joinToString()}]}""".toByteArray()
        requests.clear()
    }

    private fun answer(socket: Socket) {
        val reader = socket.getInputStream().bufferedReader()
        val head = generateSequence { reader.readLine() }.takeWhile { it.isNotEmpty() }.toList()
        val name = URLDecoder.decode(head[0].split(' ')[1].substringBefore('?').removePrefix("/models/"), "UTF-8")
        val asked =
            head
                .firstNotNullOfOrNull { Regex("Range: bytes=(\\d+)-").find(it) }
                ?.groupValues
                ?.get(1)
                ?.toInt() ?: 0
        if (name != CATALOG) requests.add(name to asked)
        val content = files[name]
        val offset = if (ignoresRanges) 0 else asked
        val length = content?.size?.minus(offset) ?: 0
        val status =
            when {
                content == null -> "404 Not Found"
                offset == 0 -> "200 OK"
                else -> "206 Partial Content\r\nContent-Range: bytes $offset-${content.size - 1}/${content.size}"
            }
        val output = socket.getOutputStream()
        output.write("HTTP/1.1 $status\r\nContent-Length: $length\r\nConnection: close\r\n\r\n".toByteArray())
        if (content != null) output.write(content, offset, if (name == CATALOG) length else minOf(length, cutAfter))
    }

    /** A closed socket takes connections until its thread has left `accept`, so this waits for that. */
    override fun close() {
        listener.close()
        serving.join()
    }

    companion object {
        const val CATALOG = "m.catalog.json"
        const val NPU = "m-SM8650.pte"

        /** Named to break a careless URL. */
        const val TWIN = "m 100%25+é?.cpu.pte"
    }
}

/** Another process, which loads the model at a URL into a folder, and dies at a step or, with `INSIDE`, within the load itself. */
object DyingApp {
    const val STATUS = 9

    @JvmStatic
    fun main(arguments: Array<String>) {
        val (url, folder, step) = arguments
        val die = { Runtime.getRuntime().halt(STATUS) }
        val loader = Loader { file, options -> Model.load(file, options).also { if (step == "INSIDE") die() } }
        RemoteModel(url, File(folder)).chip(Chip.named("SM8650")).openBlocking(loader) {
            val isUnderWay = it.totalBytes == 0L || it.bytes > 0
            if (it.step.name == step && isUnderWay) die()
            true
        }
    }
}
