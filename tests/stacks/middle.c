/* Native frames between Python ones. */
__attribute__((noinline)) int inner_c(int (*callback)(void))
{
	return callback() + 1;
}

int outer_c(int (*callback)(void))
{
	return inner_c(callback) + 1;
}
