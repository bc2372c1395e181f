package dev.ptero

import java.io.ByteArrayOutputStream
import java.io.EOFException
import java.io.File
import java.io.FileOutputStream
import java.io.IOException
import java.io.InputStream
import java.security.MessageDigest

/** Brings a catalog and its files into a [ModelFolder]. */
internal class Fetcher(
    private val catalogUrl: String,
    private val folder: ModelFolder,
    private val downloader: Downloader,
    private val listener: ProgressListener,
    private val freeBytes: (File) -> Long,
) {
    /** A phone that has a model already should not wait long for a server, so then it is asked [once]. */
    fun catalog(once: Boolean): String {
        listener.report(Step.CATALOG)
        val bytes = ByteArrayOutputStream()
        retrying(catalogUrl, if (once) 1 else ATTEMPTS, { 0 }) {
            bytes.reset()
            downloader.open(catalogUrl, 0).stream.use { stream ->
                stream.forEachPiece { piece, length ->
                    bytes.write(piece, 0, length)
                    if (bytes.size() > MAX_CATALOG_BYTES) {
                        throw DownloadException(
                            "${shown(catalogUrl)} has over 1 MiB, so it is no catalog",
                            "give the URL of X.catalog.json",
                        )
                    }
                }
            }
        }
        return bytes.toString("UTF-8")
    }

    /** Goes on from where an earlier download ended. Afterwards the file is whole, and has its hash. */
    fun download(file: CatalogFile) {
        val url = besideUrl(catalogUrl, file.name)
        val partial = folder.partial(file)
        // An earlier part may be of a file that the server has replaced since, so a resumed download gets a second try.
        repeat(if (partial.length() > 0) 2 else 1) {
            checkSpace(file, file.bytes - partial.length())
            retrying(url, ATTEMPTS, partial::length) { receive(url, file, partial) }
            if (matches(file, partial)) return moveIntoPlace(partial, folder.whole(file))
            delete(partial)
        }
        throw DownloadException("${shown(url)} does not have the catalog's hash", "upload both again from one export")
    }

    fun matches(
        file: CatalogFile,
        content: File,
    ): Boolean {
        val digest = MessageDigest.getInstance("SHA-256")
        var done = 0L
        content.inputStream().use { stream ->
            stream.forEachPiece { piece, length ->
                digest.update(piece, 0, length)
                done += length
                listener.report(Step.VERIFY, file, done)
            }
        }
        return done == file.bytes && digest.hex() == file.sha256
    }

    private fun receive(
        url: String,
        file: CatalogFile,
        partial: File,
    ) {
        val present = partial.length()
        if (present >= file.bytes) return
        listener.report(Step.DOWNLOAD, file, present)
        val download = downloader.open(url, present)
        download.stream.use { stream ->
            var done = download.offset
            if (done != 0L && done != present) throw DownloadException("the Downloader starts at byte $done", "start at $present or at 0")
            writing(file) { FileOutputStream(partial, done > 0) }.use { output ->
                stream.forEachPiece { piece, length ->
                    done += length
                    if (done > file.bytes) {
                        delete(partial)
                        throw DownloadException("${shown(url)} is longer than the catalog says", "upload both again from one export")
                    }
                    writing(file) { output.write(piece, 0, length) }
                    listener.report(Step.DOWNLOAD, file, done)
                }
            }
            if (done < file.bytes) throw EOFException("it ended after $done of ${file.bytes} bytes")
        }
    }

    /** Gives up after so many [attempts] in a row that got no further than before. */
    private fun retrying(
        url: String,
        attempts: Int,
        position: () -> Long,
        attempt: () -> Unit,
    ) {
        var furthest = position()
        var fruitless = 0
        while (true) {
            try {
                return attempt()
            } catch (error: IOException) {
                fruitless = if (position() > furthest) 0 else fruitless + 1
                furthest = maxOf(furthest, position())
                if (fruitless >= attempts) {
                    val cause = "cannot download ${shown(url)}: ${error.toString().replace(url, shown(url))}"
                    throw DownloadException(cause, "check the connection; the next call goes on from here").apply { initCause(error) }
                }
                Thread.sleep(PAUSE_MILLISECONDS * fruitless * fruitless)
            }
        }
    }

    private fun checkSpace(
        file: CatalogFile,
        missing: Long,
    ) {
        val needed = missing + SPARE_BYTES
        val free = freeBytes(folder.path)
        if (missing > 0 && free < needed) {
            throw StorageException("${file.name} needs ${needed / MEGABYTE} MB more, and ${free / MEGABYTE} MB are free")
        }
    }

    /** Keeps a failure of the disk from passing for one of the network. */
    private inline fun <T> writing(
        file: CatalogFile,
        work: () -> T,
    ): T =
        try {
            work()
        } catch (error: IOException) {
            throw StorageException("cannot write ${file.name}: ${error.message}").apply { initCause(error) }
        }

    private inline fun InputStream.forEachPiece(take: (ByteArray, Int) -> Unit) {
        val piece = ByteArray(PIECE_BYTES)
        while (true) {
            val length = read(piece)
            if (length < 0) return
            take(piece, length)
        }
    }

    private companion object {
        const val ATTEMPTS = 3
        const val PAUSE_MILLISECONDS = 250L
        const val PIECE_BYTES = 1 shl 18
        const val MAX_CATALOG_BYTES = 1 shl 20
        const val MEGABYTE = 1_000_000L

        /** For the NPU's library and the app's own needs. */
        const val SPARE_BYTES = 50 * MEGABYTE
    }
}
