package dev.ptero

import java.io.IOException
import java.io.InputStream
import java.net.HttpURLConnection
import java.net.URI
import java.net.URLEncoder

/** The rest of a file from the byte [offset] on. */
public class Download(
    public val stream: InputStream,
    /** The offset that was asked for, or 0 if the server sends the whole file. */
    public val offset: Long,
)

/** Fetches a catalog and its files. An app can bring its own, for its HTTP client, its credentials or its rules on metered networks. */
public fun interface Downloader {
    /**
     * Opens [url] at the byte [offset]. The caller closes the stream, and checks what it gives.
     *
     * An [IOException] counts as passing, and is tried again. Throw a [DownloadException] for a failure that lasts.
     */
    @Throws(IOException::class)
    public fun open(
        url: String,
        offset: Long,
    ): Download
}

/** The system's HTTP client. */
public class HttpDownloader : Downloader {
    override fun open(
        url: String,
        offset: Long,
    ): Download {
        val address = parseUrl(url)
        if (address.scheme?.lowercase() !in listOf("http", "https")) {
            throw InvalidOptionException("${shown(url)} is no http or https URL; give one, or a Downloader of your own")
        }
        val connection = address.toURL().openConnection() as HttpURLConnection
        connection.connectTimeout = TIMEOUT_MILLISECONDS
        connection.readTimeout = TIMEOUT_MILLISECONDS
        connection.useCaches = false
        // Offsets count the file's own bytes, so it must not be compressed on the way.
        connection.setRequestProperty("Accept-Encoding", "identity")
        if (offset > 0) connection.setRequestProperty("Range", "bytes=$offset-")

        val status = connection.responseCode
        val startsAtOffset = connection.getHeaderField("Content-Range").orEmpty().startsWith("bytes $offset-")
        if (status == HttpURLConnection.HTTP_OK) return Download(connection.inputStream, 0)
        if (status == HttpURLConnection.HTTP_PARTIAL && startsAtOffset) return Download(connection.inputStream, offset)
        connection.disconnect()
        val isRangeRefused = status == HttpURLConnection.HTTP_PARTIAL || status == RANGE_NOT_SATISFIABLE
        if (offset > 0 && isRangeRefused) return open(url, 0)
        if (status >= HttpURLConnection.HTTP_INTERNAL_ERROR || status in BUSY) throw IOException("the server answers with status $status")
        throw DownloadException("the server answers ${shown(url)} with status $status", "check the URL, and who may fetch it")
    }

    private companion object {
        const val TIMEOUT_MILLISECONDS = 15_000
        const val RANGE_NOT_SATISFIABLE = 416
        val BUSY = listOf(408, 429)
    }
}

/** A URL for a message or a log. Its query and its user may be secrets. */
internal fun shown(url: String): String = url.substringBefore('?').replace(Regex("//[^/]*@"), "//")

internal fun parseUrl(url: String): URI =
    runCatching { URI(url) }.getOrNull()?.takeIf { it.isAbsolute && !it.isOpaque }
        ?: throw InvalidOptionException("${shown(url)} is no URL; give a whole one, such as https://example.com/model.catalog.json")

/** The URL of the file [name] in the folder of [url]. */
internal fun besideUrl(
    url: String,
    name: String,
): String {
    val folder = url.takeWhile { it != '?' && it != '#' }.substringBeforeLast('/')
    return folder + "/" + URLEncoder.encode(name, "UTF-8").replace("+", "%20")
}
